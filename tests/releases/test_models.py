"""A model pinned to a release is right on it and on the newest, in every form not refused."""

import numpy as np
import pytest

import attnc
from attnc import AttncError, manifest
from tests.releases import jobs
from tests.releases.installed import NEWEST, PINS, needs_releases, on_cpu
from tests.releases.models import TOLERANCE, compiled, worst_error
from tests.support.parity import numpy_reference
from tests.support.tiny import tiny

pytestmark = needs_releases

MODELS = ["llama", "mistral", "gemma2", "gemma4"]
FORMS = ["auto", "internal", "external", "maskless", "gqa"]
NO_PADDING = [(pin, name, "gqa") for pin in ("1.30", "1.31") for name in ("mistral", "gemma2")]


def first_pin(name, form):
    """Stated apart from the table, so that a mistake there cannot excuse a refusal."""
    if form == "maskless":
        return "1.28" if name == "llama" else None
    if form == "gqa":
        return {"llama": "1.23", "mistral": "1.24", "gemma2": "1.24", "gemma4": "1.30"}[name]
    return "1.25" if form == "external" else "1.23"


def runtimes(result):
    drivable = not any("genai cannot drive" in warning.message for warning in result.warnings)
    return ["driver", "genai"] if drivable else ["driver"]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("pin", PINS)
def test_a_form_is_right_or_refused(pin, name, form):
    first = first_pin(name, form)
    if first is None or PINS.index(pin) < PINS.index(first):
        with pytest.raises(AttncError, match=f"cannot take the {form} form"):
            compiled(name, ort=pin, form=form)
        return
    result = compiled(name, ort=pin, form=form)
    assert name == "gemma4" or runtimes(result) == ["driver", "genai"]
    skip = ("padded batch",) if (pin, name, form) in NO_PADDING else ()
    for release in dict.fromkeys([pin, NEWEST]):
        for runtime in runtimes(result):
            process = on_cpu(release)
            error, scenario = worst_error(process, tiny(name), result.folder, runtime, skip=skip)
            assert error < TOLERANCE, f"{scenario}, through {runtime} on {release}"


@pytest.mark.parametrize("pin, name, form", NO_PADDING)
def test_a_padded_batch_on_a_short_gqa_cache_is_a_stated_error(pin, name, form):
    folder, only = compiled(name, ort=pin, form=form).folder, ("padded batch",)
    assert any("padded batch with a ring" in limit for limit in manifest.read(folder)["limits"])
    assert "GroupQueryAttention" in on_cpu(pin)(jobs.refusal, jobs.traces, folder, "driver", only)
    whole = compiled(name, ort=pin, form=form, without=("ring",)).folder
    for runtime in ("driver", "genai"):
        assert worst_error(on_cpu(pin), tiny(name), whole, runtime, only)[0] < TOLERANCE


@pytest.mark.parametrize("pin", ["1.23", "1.24", "1.25"])
def test_f16_is_right_around_the_release_that_mends_it(pin):
    folder = compiled("llama", ort=pin, dtype="f16").folder
    error, scenario = worst_error(on_cpu(pin), tiny("llama"), folder, "driver")
    assert error < 0.05, scenario


@pytest.mark.parametrize("quant", ["int4", "int8"])
def test_quantised_weights_give_the_same_logits_on_the_oldest_release(quant):
    folder, rows = compiled("llama", ort=PINS[0], quant=quant).folder, [[tiny("llama").tokens(9)]]
    (old,), (new,) = (on_cpu(pin)(jobs.steps, folder, rows)[0] for pin in (PINS[0], NEWEST))
    assert abs(old["last"] - new["last"]).max() < 0.05 * new["last"].std()


@pytest.mark.parametrize("pin", PINS)
def test_a_heads_residue_corrects_the_likeliest_logits(handmade, pin):
    handmade.enlarge_vocabulary()
    handmade.edit('"1.32"', f'"{pin}", quant = int4, quant_overrides = [["layers.*", none]]')
    result, rows = attnc.compile(handmade.spec, handmade.out), [[3, 16383, 40], [9000, 5, 7]]
    (step,), _ = on_cpu(pin)(jobs.steps, result.folder, [rows])
    reference = numpy_reference(result._plan.model, handmade.folder)
    expected = np.stack([reference(row)[-1] for row in rows])
    errors = np.take_along_axis(step["last"] - expected, np.argsort(-expected)[:, :16], 1)
    assert errors.std() < 0.02 * expected.std()


@pytest.mark.parametrize("form", ["auto", "internal", "maskless", "gqa"])
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_a_model_runs_from_the_release_it_asks_for_and_is_never_wrong_before(name, form):
    if first_pin(name, form) is None:
        name = "llama-untied"
    folder = compiled(name, ort=NEWEST, form=form).folder
    needed = manifest.read(folder)["requires"]["onnxruntime"]
    for pin in PINS[: PINS.index(needed)]:
        told = on_cpu(pin)(jobs.refusal, jobs.traces, folder, "driver", ["prompt"])
        assert told and needed in told, f"on {pin}"
    assert worst_error(on_cpu(needed), tiny(name), folder, "driver")[0] < TOLERANCE
