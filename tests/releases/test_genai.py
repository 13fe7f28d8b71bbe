"""The emitted config in each real onnxruntime-genai release."""

import functools
import importlib.metadata
from concurrent.futures.process import BrokenProcessPool

import pytest

import attnc
from attnc import manifest
from attnc.targets import table
from tests.releases import jobs
from tests.releases.installed import GENAI, NEWEST, PINS, needs_releases, on_cpu, wheel_folder
from tests.releases.models import TOLERANCE, compiled, worst_error
from tests.releases.towers import TYPES
from tests.support import serving
from tests.support.tiny import make, tiny

pytestmark = needs_releases


@pytest.mark.parametrize("version", GENAI)
def test_the_table_has_the_ort_that_each_wheel_asks_for(version):
    [wheel] = importlib.metadata.distributions(
        path=[str(wheel_folder(f"onnxruntime-genai=={version}"))]
    )
    assert f"onnxruntime>={table.GENAI_RELEASES[table.Version.parse(version)]}" in wheel.requires


@pytest.mark.parametrize("name", ["llama", "mistral"])
@pytest.mark.parametrize("pin", PINS)
def test_the_config_generates_in_the_oldest_genai_that_it_allows(pin, name):
    model, folder = tiny(name), compiled(name, ort=pin, form="auto").folder
    oldest, prompt = manifest.read(folder)["requires"]["genai"], model.tokens(11)
    version, ids = on_cpu(NEWEST, oldest)(jobs.generate, folder, prompt, 12)
    assert version == oldest
    assert ids == [*prompt, *model.greedy(prompt, 12)]


# A model that needs the capability and no later one: (checkpoint, changes to it, without rings).
_NEEDING = {
    "genai_last_logits": ("llama", {}, True),
    "genai_cacheless_layers": ("gemma4-e", {"global_head_dim": 16, "head_dim": 16}, True),
    "genai_recurrent_state": ("lfm2", {}, True),
    "genai_head_size_per_layer": ("gemma4-e", {}, True),
    "genai_kv_heads_per_layer": ("gemma4-31b", {}, True),
    "genai_short_buffers": ("mistral", {}, False),
    "genai_type_gemma4_unified": ("gemma4", {}, False),
}


# What the release must have in its Python module.
_OFFERS = {
    "genai_tag_tokens": ("Tokenizer", "bot_token_id"),
    "genai_engine": ("Engine", "create_request"),
    "genai_speculation": ("GeneratorParams", "set_speculative_options"),
}
_ROWS = [
    name
    for name, capability in table.CAPABILITIES.items()
    if capability.product == "genai" and capability.rows[0].basis == "measured"
    if name not in TYPES  # test_towers.py has those
]


@pytest.mark.parametrize("capability", _OFFERS)
def test_a_genai_feature_starts_at_the_release_that_its_row_names(capability):
    first = str(table.CAPABILITIES[capability].rows[0].since)
    assert on_cpu(NEWEST, first)(serving.offers, *_OFFERS[capability])
    assert not on_cpu(NEWEST, GENAI[GENAI.index(first) - 1])(serving.offers, *_OFFERS[capability])


@pytest.mark.parametrize("capability", [name for name in _ROWS if name not in _OFFERS])
def test_a_genai_row_starts_at_the_release_it_names(capability, tmp_path):
    name, changes, no_ring = _NEEDING[capability]
    model = make(name, tmp_path / name, **changes) if changes else tiny(name)
    without = ["length_check", *["ring"] * no_ring]  # each would ask for a later release
    folder = attnc.compile(model.spec, tmp_path / "out", capacity=64, without=without).folder
    first = str(table.CAPABILITIES[capability].rows[0].since)
    assert manifest.read(folder)["requires"]["genai"] == first

    only = ("long prompt", "padded batch")
    error = functools.partial(worst_error, model=model, folder=folder, runtime="genai", only=only)
    assert error(on_cpu(NEWEST, first))[0] < TOLERANCE
    # A release that does not know a state's input crashes, so this process is not one to reuse.
    with pytest.raises((attnc.AttncError, BrokenProcessPool)):
        error(on_cpu.__wrapped__(NEWEST, GENAI[GENAI.index(first) - 1]))
