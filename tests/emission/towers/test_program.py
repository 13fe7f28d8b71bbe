"""An encoder's parts, in graphs against the NumPy reference."""

import numpy as np
import onnxruntime
import pytest

import attnc
from attnc import manifest
from attnc.commands.plan import plan
from attnc.frontend.load import load
from attnc.runtime import images
from attnc.verification.shrink import with_random_checkpoint
from tests.support.kv import refusal, write
from tests.support.parity import numpy_reference
from tests.support.small_tower import with_tower


def group(fields):
    return f"attention p {{ heads = 4, kv_heads = 2, head_dim = 8, {fields} }}"


GRID = "let eye = image_encoder(3, 12, see, inputs = patch_grid(2, 2), marker = [4, 3, 5])"
CASES = {
    "a window on both sides": group("mask = abs(q - k) < 5"),
    "a causal mask": group("mask = k <= q"),
    "queries that see nothing": group("mask = k < q - 3"),
    "a bias, a cap and a scale": group("mask = true, bias = (k - q) / 9, softcap = 2, scale = 1"),
    "a mask for each head": group("mask = k % 4 != head"),
    "rotation by the row's place": group("mask = true, rope = rotation([1, 0.3])"),
    "rotation by y and x": group("mask = true, rope = axial(9)"),
    "in two parts": group('mask = true, rope = axial(9, ["x", "y"], apart = true)'),
    "in part of each part": group(
        'mask = true, rope = with_axes(rotation([1, 0.5], interleaved = true), ["x", "t"], 2)'
    ),
    "attention after a merge": group("mask = true, rope = axial(9)")
    + '\nfn see(pixels, x, y) = pool_patches(mixed(linear(merge_patches(pixels, 2), "in", 32)), 2)',
    "a stretched table": """
        fn see(pixels, x, y) = stretched_table(x, y, weight("t", [9, 32]), 3) * sum(pixels)""",
    "bounds": """
        fn see(pixels, x, y) = clamp(linear(pixels, "in", 32), weight("a", []), weight("b", []))""",
    "a grid": GRID,
    "whole images": "let eye = image_encoder(3, 12, see, inputs = whole_images(12, 2))",
    "two levels": """
        fn see(pixels, x, y) = [mixed(linear(pixels, "in", 32)), linear(pixels, "deep", 32)]
        fn block(x, layer) = add_media(x + attend(layer, x, x, x), layer.index + 1)""",
    "three axes in the decoder": GRID
    + """
attention a {
  heads = 4, head_dim = 8, mask = k <= q, rope = with_axes(rotation([1, 0.7, 0.4]), ["t", "y", "x"])
}""",
}


def built(tmp_path, text, **options):
    spec = write(tmp_path, with_tower(text))
    model = with_random_checkpoint(load(spec, {}).model, tmp_path / "weights", on_grid=False)
    options |= {"weights": tmp_path / "weights", "capacity": 512}
    folder = attnc.compile(spec, tmp_path / "model", **options).folder
    reference = numpy_reference(load(spec, {}).model, model.checkpoint.base)
    return folder, reference, manifest.read(folder)["contract"]["media"]


def prompt(entry, media):
    runs = (images.placeholders(entry, image) for image in images.split(media, entry))
    return [9, *(token for run in runs for token in (*run, 8))]


@pytest.mark.parametrize("case", CASES)
def test_two_images_of_which_one_takes_several_tiles(case, tmp_path):
    folder, reference, entry = built(tmp_path, CASES[case], logits="all")
    media = images.made_up(
        entry, [3, 290 // images.described(entry)["merge"] ** 2], np.random.default_rng(0)
    )
    tokens, driver = prompt(entry, media), attnc.Driver(folder, threads=1)
    driver.step([tokens], media)
    np.testing.assert_allclose(driver.output("logits")[0], reference(tokens, media), atol=1e-3)
    np.testing.assert_allclose(driver.step([[7]])[0], reference([*tokens, 7], media)[-1], atol=1e-3)


@pytest.mark.parametrize("provider", ["cpu", "cuda"])
def test_positions_follow_images_in_a_batch_and_after_a_rewind(provider, tmp_path):
    text = CASES["three axes in the decoder"]
    folder, reference, entry = built(tmp_path, text, provider=provider, io="explicit")
    random = np.random.default_rng(0)
    wide, tall = (images.made_up(entry, [size], random) for size in (12, 6))
    both = {name: np.concatenate([wide[name], tall[name]]) for name in wide}
    rows = [prompt(entry, wide), prompt(entry, tall)]
    driver = attnc.Driver(folder, batch=2, provider="cpu", threads=1)
    driver.step(rows, both)
    driver.step([[10], [11]])
    driver.rewind([len(row) for row in rows])
    want = [reference([*row, 7], own)[-1] for row, own in zip(rows, (wide, tall), strict=True)]
    np.testing.assert_allclose(driver.step([[7], [7]]), want, atol=1e-3)
    assert "cut a block" in refusal(driver.rewind, 4)


def test_the_order_of_a_list_of_patches_does_not_matter(tmp_path):
    folder, _, entry = built(tmp_path, group("mask = true, rope = axial(9)"))
    media = images.made_up(entry, [6], random := np.random.default_rng(0))
    order = random.permutation(media[images.PIXELS].shape[1])
    session = onnxruntime.InferenceSession(folder / "vision.onnx")
    shuffled = session.run(None, {name: array[:, order] for name, array in media.items()})
    np.testing.assert_allclose(shuffled[0], session.run(None, media)[0], atol=1e-5)


@pytest.mark.parametrize(
    ("mask", "provider", "masked", "tiled"),
    [
        ("q - k < 2 ** 21", "cuda", False, False),
        ("q - k < 5", "cuda", True, True),
        ("true", "cpu", False, True),
    ],
)
def test_no_kernel_holds_a_square_of_scores_or_a_needless_mask(
    mask, provider, masked, tiled, tmp_path
):
    spec = write(tmp_path, with_tower(group(f"mask = {mask}")))
    planned = plan(spec, provider=provider, dtype="f16")
    [kernel] = (i.op.kernel for i in planned.instructions.values() if hasattr(i.op, "kernel"))
    assert (kernel.masked, bool(kernel.tile)) == (masked, tiled)
