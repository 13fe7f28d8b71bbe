"""Convolutions, recurrences and latents in the real runtime, against the NumPy reference."""

import numpy as np
import onnxruntime_genai as og
import pytest

from attnc import AttncError, Driver, manifest, verify
from attnc.commands.plan import plan
from attnc.resources import SPECS
from attnc.runtime.genai_session import GenaiSession
from attnc.verification.numpy_recurrent import recurred
from tests.support.hybrid import EVERY_KIND, compiled, spec_of
from tests.support.kv import refusal, transcript
from tests.support.parity import assert_parity

_FUSED = {"provider": "cuda", "dtype": "f32", "contrib": True}


@pytest.mark.parametrize(
    ("layers", "options"),
    [
        (EVERY_KIND, {}),
        (EVERY_KIND, {"form": "internal", "logits": "all"}),
        (EVERY_KIND, {"form": "gqa"}),
        (EVERY_KIND, {"provider": "cuda"}),
        (EVERY_KIND, {"contrib": True}),
        (EVERY_KIND, _FUSED),
        ('["conv", "conv"]', {}),
        ('["several", near, "several"]', {}),
        ('["several", near, "several"]', {"provider": "cuda"}),
        ('["gated", "delta"]', {}),
        ("[one, one, one]", {"form": "maskless"}),
        ("[ringed, ringed, borrow(ringed)]", {}),
        ("[ringed, ringed, borrow(ringed)]", {"provider": "cuda"}),
    ],
)
def test_every_scenario_in_genai_and_the_driver(tmp_path, layers, options):
    folder, reference = compiled(tmp_path, layers, **options)
    for runtime in ("genai", "driver"):
        assert_parity(folder, reference, runtime, tolerance=1e-4)


@pytest.mark.parametrize(
    "options", [{}, {"io": "explicit"}, {"form": "internal"}, _FUSED, _FUSED | {"io": "explicit"}]
)
def test_padding_never_enters_a_state(tmp_path, options):
    folder, reference = compiled(tmp_path, capacity=256, **options)
    driver, random, rows = (
        Driver(folder, batch=3, threads=1, provider="cpu"),
        np.random.default_rng(0),
        [[]] * 3,
    )
    for _ in range(12):
        step = [random.integers(64, size=n).tolist() for n in random.choice([1, 1, 2, 3, 17], 3)]
        rows = [row + new for row, new in zip(rows, step, strict=True)]
        want = [reference(row)[-1] for row in rows]
        np.testing.assert_allclose(driver.step(step), want, atol=1e-4)


@pytest.mark.parametrize("session", [Driver, GenaiSession])
def test_a_rewind_is_to_nothing_or_an_error(tmp_path, session):
    folder, reference = compiled(tmp_path)
    model = session(folder, threads=1)
    model.step([[1, 2, 3, 4]])
    assert "keeps no earlier version" in refusal(model.rewind, 3)
    np.testing.assert_allclose(model.step([[5]])[0], reference([1, 2, 3, 4, 5])[-1], atol=1e-4)
    model.rewind(0)
    np.testing.assert_allclose(model.step([[6, 7]])[0], reference([6, 7])[-1], atol=1e-4)


def test_stock_genai_refuses_a_rewind_too(tmp_path):
    model = og.Model(str(compiled(tmp_path, '["conv", one]')[0]))
    generator = og.Generator(model, og.GeneratorParams(model))
    generator.append_tokens([1, 2, 3, 4])
    with pytest.raises(RuntimeError, match="snapshot"):
        generator.rewind_to(2)


def test_a_mask_padded_on_the_left_is_refused_though_no_layer_attends(tmp_path):
    driver = Driver(compiled(tmp_path, '["gated"]')[0], threads=1)
    states = (given for given in driver.session.get_inputs() if "past" in given.name)
    sizes = {x.name: [n if isinstance(n, int) else 1 for n in x.shape] for x in states}
    feeds = {name: np.zeros(shape, np.float32) for name, shape in sizes.items()}
    feeds |= {"input_ids": np.array([[0, 1]]), "attention_mask": np.array([[0, 1]])}
    with pytest.raises(Exception, match=r"padded.on.the.right"):
        driver.session.run(None, feeds)


def test_layers_of_different_shapes_run_on_the_driver_with_a_warning(tmp_path):
    [warning] = plan(spec_of(tmp_path, '["conv", "long"]')).warnings[-1:]
    assert "every layer's `conv_state` to have one shape" in warning.message
    assert_parity(*compiled(tmp_path, '["conv", "long"]'), "driver", tolerance=1e-4)
    with pytest.raises(AttncError):
        GenaiSession(tmp_path / "model", threads=1).step([[1, 2]])


@pytest.mark.parametrize(("layers", "buffers"), [(1, 2), (2, 2), (3, 4), (4, 4)])
def test_two_layers_keep_their_latents_in_one_pair_of_buffers(tmp_path, layers, buffers):
    folder, _ = compiled(tmp_path, f"repeat(one, {layers})")
    held = [value.numpy().nbytes for value in Driver(folder).caches.values()]
    assert held == [64 * 24 * 4] * buffers
    assert manifest.read(folder)["plan"]["cache_bytes"] == sum(held)


@pytest.mark.parametrize("spec", ["qwen3.5.kv", "lfm2.kv"])
def test_a_shrunk_hybrid_survives_quantisation(spec):
    verdict = verify(SPECS / spec, shrink=True, capacity=64, quant="int4")
    assert verdict.passed, str(verdict)


def test_a_shrunk_hybrid_shows_a_wrong_decay(monkeypatch):
    def forgetful(op, query, key, value, decay, rate):
        return recurred(op, query, key, value, 1.1 * decay, rate)

    monkeypatch.setattr("attnc.verification.numpy_model.recurred", forgetful)
    verdict = verify(SPECS / "qwen3.5.kv", shrink=True, capacity=64)
    assert min(outcome.error for outcome in verdict.outcomes) > 0.01


def test_what_cannot_be_planned(tmp_path, snapshot):
    cases = [("", {"ort": "1.24"})]
    cases += [(f"cache {{ needs = [{need}] }}", {}) for need in ("beams", "rewind")]
    cases += [("cache { needs = [graph_capture] }", {"provider": "cuda", "ort": "1.28"})]
    cases += [("", {"cache_dtype": "int8"})]
    told = [
        (f"{extra} {options}", refusal(plan, spec_of(tmp_path, extra=extra), **options))
        for extra, options in cases
    ]
    snapshot(transcript(told))
