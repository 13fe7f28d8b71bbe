"""Each family's image tower against transformers, in stock genai and in the driver."""

import functools
import tracemalloc
from types import SimpleNamespace

import numpy as np
import onnxruntime
import onnxruntime_genai as og
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

import attnc
from attnc import manifest
from attnc.checkpoints import tensors as checkpoint_tensors
from attnc.checkpoints.datafile import write_data
from attnc.commands.plan import plan
from attnc.lowering.long_prompts import SHORTEST
from attnc.resources import SPECS
from attnc.runtime import images
from attnc.runtime.genai_session import GenaiSession
from tests.support import tiny_tokenizer as ids
from tests.support.built import change_json, command, copy
from tests.support.kv import refusal
from tests.support.parity import errors
from tests.support.quantised import Gptq, quantised
from tests.support.tiny import Tiny, make
from tests.support.towers import TOWERS, features, picture, reference, seeing

USUAL = ("gemma4-e", "gemma3", "qwen3_vl", "qwen3_5")
EACH = [name if name in USUAL else pytest.param(name, marks=pytest.mark.matrix) for name in TOWERS]


@functools.cache
def compiled(name, **options):
    checkpoint = seeing(name)
    folder = checkpoint.folder.with_name(f"{checkpoint.folder.name}-{len(options)}{options}")
    return attnc.compile(checkpoint.spec, folder, capacity=1024, **options).folder


@functools.cache
def expected(name):
    return reference(seeing(name))


@pytest.mark.parametrize("runtime", ["genai", "driver"])
@pytest.mark.parametrize("name", EACH)
def test_every_scenario_matches_transformers(name, runtime):
    found = errors(compiled(name), expected(name), runtime)
    assert {"adjacent images", "padded batch"} <= set(found)
    assert runtime == "genai" or "image in a second turn" in found
    assert max(found.values()) < 1e-3, found


@pytest.mark.parametrize("sizes", [[(150, 100)], [(150, 100), (90, 170)]], ids=["one", "two"])
@pytest.mark.parametrize("name", EACH)
def test_image_files_give_transformers_logits_in_stock_genai(name, sizes, tmp_path):
    folder = compiled(name)
    entry = manifest.read(folder)["contract"]["media"]
    spelt = dict(zip(range(ids.BEGIN_IMAGE, ids.END_IMAGE + 1), TOWERS[name][3], strict=True))
    marker = "".join(spelt[token] for token in images.described(entry)["marker"])
    files = [str(picture(tmp_path / f"{i}.png", *size)) for i, size in enumerate(sizes)]
    model = og.Model(str(folder))
    prompt = "<bos>a" + f"{marker}b" * len(files)
    inputs = model.create_multimodal_processor()(prompt, images=og.Images.open(*files))
    tokens = inputs["input_ids"].as_numpy()[0].tolist()
    names = images.NAMES[images.described(entry)["inputs"]]
    each = images.split({name: inputs[name].as_numpy() for name in names}, entry)
    media = {name: np.concatenate([image.inputs[name] for image in each]) for name in names}
    assert tokens.count(ids.IMAGE) > 8 * len(files)  # each is longer than the window

    tower = onnxruntime.InferenceSession(folder / "vision.onnx")
    for image in each:
        ours = tower.run(None, dict(image.inputs))[0].reshape(image.tokens, -1)
        np.testing.assert_allclose(ours, features(expected(name).model, image.inputs), atol=1e-3)

    generator = og.Generator(model, og.GeneratorParams(model))
    generator.set_inputs(inputs)
    got = [generator.get_logits()[0, -1]]
    for token in (reply := seeing(name).tokens(3)):
        generator.append_tokens([token])
        got.append(generator.get_logits()[0, -1])
    np.testing.assert_allclose(got, expected(name)(tokens + reply, media)[-4:], atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3_vl", {"provider": "cuda"}),
        ("qwen3_vl", {"form": "internal"}),
        *(
            pytest.param(name, options, marks=pytest.mark.matrix)
            for name, options in [
                ("qwen3_vl", {"form": "gqa"}),
                ("qwen3_vl", {"contrib": True, "logits": "all"}),
                ("qwen3_5", {"provider": "cuda"}),
                ("gemma3", {"provider": "cuda"}),
                ("gemma4-e", {"provider": "cuda"}),
                ("gemma4-26b", {"form": "internal"}),
            ]
        ),
    ],
    ids=str,
)
def test_other_builds_match_too(name, options):
    only = ["adjacent images", *["padded batch"] * (options.get("form") != "internal")]
    found = errors(compiled(name, **options), expected(name), only=only)
    assert max(found.values()) < 1e-3, found


def test_genai_forgets_a_batchs_padding_and_a_growing_cache_refuses_that():
    session = GenaiSession(compiled("qwen3_vl", form="internal"), batch=2, threads=1)
    session.step([[20, 21, 22], [23]])
    assert "mask and positions disagree" in refusal(session.step, [[24], [25]]).replace("_", " ")


def test_genai_is_not_rewound_to_before_an_image():
    session = GenaiSession(compiled("qwen3_vl"), threads=1)
    entry = session.contract["media"]
    media = images.made_up(entry, [6], np.random.default_rng(0))
    session.step([[20, 21, *images.placeholders(entry, *images.split(media, entry)), 22]], media)
    assert "as if the image were there" in refusal(session.rewind, 1)


@pytest.mark.parametrize("name", ["gemma4-26b", "gemma3", "qwen3_vl"])
def test_text_only_is_the_plain_decoder_and_refuses_placeholders(name):
    folder = compiled(name, text_only=True)
    contract = manifest.read(folder)["contract"]
    assert (contract["media"], contract["block_tokens"]) == (None, [])
    assert [path.name for path in folder.glob("*.onnx")] == ["model.onnx"]
    assert errors(folder, expected(name), only=["long prompt"])["long prompt"] < 1e-3
    for need in ("engine", "speculation"):
        assert "`--text-only`" in refusal(plan, seeing(name).spec, needs=[need])
        assert plan(seeing(name).spec, needs=[need], text_only=True).abilities[need] is None

    assert "does not take" in refusal(attnc.Driver(folder).step, [[20, ids.IMAGE, 21]])
    model = og.Model(str(folder))
    with pytest.raises(RuntimeError, match="placeholder_for_a_medium"):
        og.Generator(model, og.GeneratorParams(model)).append_tokens([20, ids.IMAGE, 21])


def test_text_only_refuses_the_marker_that_a_chat_template_writes_for_an_image():
    driver = attnc.Driver(compiled("gemma3", text_only=True))
    assert "does not take" in refusal(driver.step, [[20, ids.BEGIN_IMAGE, 21]])


@pytest.mark.parametrize("token", [ids.AUDIO, ids.VIDEO])
def test_a_model_with_images_refuses_other_media_but_not_a_sampled_token(token):
    model = og.Model(str(compiled("gemma4-e")))
    with pytest.raises(RuntimeError, match="placeholder_for_a_medium"):
        og.Generator(model, og.GeneratorParams(model)).append_tokens([20, token, 21])
    assert np.isfinite(attnc.Driver(compiled("gemma4-e")).step([[token]])).all()


@pytest.mark.matrix
def test_experts_that_are_stacked_as_published_give_the_same_weights(tmp_path):
    checkpoint = seeing("qwen3_vl_moe")
    weights = copy(checkpoint.folder, tmp_path, "weights")
    tensors = load_file(weights / "model.safetensors")
    flipped = {n: t.swapaxes(1, 2).copy() for n, t in tensors.items() if ".experts." in n}
    assert flipped
    save_file(tensors | flipped, weights / "model.safetensors")
    other = attnc.compile(checkpoint.spec, tmp_path / "out", weights=weights).folder
    data = "model.onnx.data"
    assert (other / data).read_bytes() == (compiled("qwen3_vl_moe") / data).read_bytes()


@pytest.mark.parametrize("name", EACH)
def test_run_takes_a_photo_as_a_viewer_shows_it(name, tmp_path, capsys):
    upright = Image.open(picture(tmp_path / "upright.png", 90, 60))
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.transpose(Image.ROTATE_90).save(tmp_path / "turned.png", exif=exif)
    other = picture(tmp_path / "other.jpg", 61, 90)

    def reply(*files):
        flags = [word for file in files for word in ("--image", file)]
        code, out, err = command(capsys, "run", compiled(name), *flags, "What?", "--max-tokens", 24)
        assert code == 0, err
        return out

    first = reply(tmp_path / "upright.png", other)
    assert first == reply(tmp_path / "turned.png", other)
    assert first != reply(other)


@pytest.mark.parametrize("name", ["qwen3_vl", pytest.param("gemma3", marks=pytest.mark.matrix)])
def test_an_adapter_of_the_tower_is_merged(name, tmp_path):
    import peft
    import torch

    logits = reference(seeing(name))
    modules = r".*(visual\.blocks|vision_tower).*(qkv|q_proj|fc2)"
    tuned = peft.get_peft_model(logits.model, peft.LoraConfig(r=4, target_modules=modules))
    with torch.no_grad():
        for parameter in (p for p in tuned.parameters() if p.requires_grad):
            parameter.normal_(0, 0.2, generator=torch.Generator().manual_seed(0))
    tuned.save_pretrained(tmp_path / "adapter")
    options = {"adapter": tmp_path / "adapter", "capacity": 1024}
    folder = attnc.compile(seeing(name).spec, tmp_path / "out", **options).folder
    only = ["adjacent images"]
    assert errors(folder, logits, only=only)[only[0]] < 1e-3
    assert errors(compiled(name), logits, only=only)[only[0]] > 0.01


def test_a_lock_and_explain_have_the_tower(tmp_path, capsys):
    spec = tmp_path / "model.kv"
    spec.write_text(seeing("qwen3_vl").spec.read_text())
    assert "image tower:" in str(attnc.explain(spec))
    attnc.lock(spec)
    assert "vision.onnx" in spec.with_suffix(".kv.lock").read_text()
    spec.write_text(spec.read_text().replace("axial(base = 1e4)", "axial(base = 100)"))
    code, out, err = command(capsys, "check", "--locked", spec)
    assert code and "mathematics" in out + err


@pytest.mark.parametrize("quant", ["int4", pytest.param("int8_fast", marks=pytest.mark.matrix)])
def test_a_quantised_build_has_a_tower_of_8_bits(quant):
    media = None
    features = []
    for folder in (compiled("gemma4-e"), compiled("gemma4-e", quant=quant)):
        entry = manifest.read(folder)["contract"]["media"]
        media = media or images.made_up(entry, [6], np.random.default_rng(0))
        features += onnxruntime.InferenceSession(folder / "vision.onnx").run(None, media)
    assert 1e-3 < np.linalg.norm(features[1] - features[0]) / np.linalg.norm(features[0]) < 0.06


def two_turns(name, folder, logits):
    """The relative errors after a long image and a second one, and the effect of other pixels."""
    entry, random = manifest.read(folder)["contract"]["media"], np.random.default_rng(0)
    first = images.made_up(entry, [210], random)
    second = first | {images.PIXELS: -first[images.PIXELS]}
    image = images.placeholders(entry, *images.split(first, entry))
    turns = [[*seeing(name).tokens(SHORTEST - len(image) + 8), *image, 22], [20, *image, 21]]
    driver = attnc.Driver(folder, threads=1)
    got = [driver.step([turns[0]], first)[0], driver.step([turns[1]], second)[0]]

    def wanted(*each):
        media = {key: np.concatenate([one[key] for one in each]) for key in first}
        return logits([*turns[0], *turns[1]], media)[[len(turns[0]) - 1, -1]]

    want = wanted(first, second)
    gaps = (np.linalg.norm(x - want, axis=1) for x in (got, wanted(second, first)))
    return [gap / np.linalg.norm(want, axis=1) for gap in gaps]


@pytest.mark.parametrize("name", ["qwen3_vl", pytest.param("gemma4-e", marks=pytest.mark.matrix)])
def test_images_reach_the_long_program_of_a_packed_checkpoint(name, tmp_path):
    matrices = r"\.(layers|blocks)\.\d+\..*(proj(ection)?|gate|qkv|fc\d)(\.linear)?\.weight$"
    writer = Gptq(group=16, symmetric=False, act_order=True)
    packed, twin = quantised(Tiny(seeing(name).folder, 0, 0), tmp_path, writer, matrices)
    built = attnc.compile(seeing(name).spec, tmp_path / "out", weights=packed.folder, capacity=1024)
    assert built._plan.uses("long_prompts")
    error, effect = two_turns(name, built.folder, reference(twin))
    assert (10 * error < effect).all(), (error, effect)


@pytest.mark.matrix
@pytest.mark.parametrize("name", USUAL)
def test_images_fit_an_int8_cache_that_was_calibrated_on_text(name, tmp_path):
    options = {"scales": tmp_path / "scales.json", "capacity": 1024}
    attnc.calibrate(seeing(name).spec, text=[seeing(name).tokens(300, 5)], **options)
    built = attnc.compile(seeing(name).spec, tmp_path / "out", cache_dtype="int8", **options)
    error, effect = two_turns(name, built.folder, expected(name))
    assert (40 * error < effect).all(), (error, effect)


@pytest.mark.parametrize("dtype", ["f32", "f16"])
def test_bounds_may_be_infinite(dtype, tmp_path):
    weights = copy(seeing("gemma4-e").folder, tmp_path, "weights")
    tensors = load_file(weights / "model.safetensors")
    for name in (name for name in tensors if ".mlp." in name and name.endswith(("min", "max"))):
        tensors[name] = np.array(-np.inf if name.endswith("min") else np.inf, np.float32)
    save_file(tensors, weights / "model.safetensors", {"format": "pt"})
    options = {"weights": weights, "capacity": 1024, "dtype": dtype}
    folder = attnc.compile(seeing("gemma4-e").spec, tmp_path / "out", **options).folder
    found = errors(folder, reference(SimpleNamespace(folder=weights)), only=["adjacent images"])
    assert found["adjacent images"] < (1e-3 if dtype == "f32" else 0.1)


@pytest.mark.matrix
@pytest.mark.parametrize("name", ["gemma3-4b", "gemma4-e2b", "gemma4-26b", "qwen3-vl-moe"])
def test_a_ready_spec_is_right_when_shrunk(name):
    verdict = attnc.verify(SPECS / f"{name}.kv", shrink=True)
    assert "adjacent images" in [outcome.scenario for outcome in verdict.outcomes]
    assert verdict.passed, str(verdict)


@pytest.mark.parametrize("quant", ["none", pytest.param("int4", marks=pytest.mark.matrix)])
def test_a_towers_weights_stream(quant, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint_tensors, "BLOCK_ELEMENTS", 1 << 13)
    tower = TOWERS["qwen3_vl"][1] | {"intermediate_size": 4096, "hidden_size": 256}
    folder = make("qwen3_vl", tmp_path / "weights", vision_config=tower).folder
    change_json(folder / "config.json", lambda config: config.update(TOWERS["qwen3_vl"][2]))
    planned = plan(attnc.init(folder, tmp_path / "model.kv"), quant=quant)
    assert planned.model.media
    opened = checkpoint_tensors.open_checkpoint(folder, planned.model)
    tracemalloc.start()
    try:
        write_data(tmp_path / "data", opened, planned.storage, lambda _: None)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 256 * 4096 * 2  # half of one matrix
