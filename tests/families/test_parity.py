"""Every family, from `attnc init` to stock genai, against transformers."""

import pytest

import attnc
from attnc.commands.plan import plan
from tests.support.families import ONE_ROW, SCENARIOS, edited, reference
from tests.support.parity import assert_parity, errors
from tests.support.tiny import NAMES, make, tiny

WINDOWED = [name for name in NAMES if name.startswith(("mistral", "phi3", "gemma", "qwen2-w"))]
VARIANTS = ["llama-linear", "llama-yarn", "llama-biased"]
CASES = [
    (name, form)
    for name in NAMES
    for form in (["auto"] if name in VARIANTS else ["internal", "external", "maskless", "gqa"])
    if not (form == "maskless" and name in WINDOWED)
]


@pytest.mark.parametrize(("name", "form"), CASES)
def test_family_matches_transformers(name, form, tmp_path):
    options = {"form": form, "capacity": 64}
    compiled = attnc.compile(tiny(name).spec, tmp_path / "out", **options)
    if form == "gqa" and any(g.uses("ring") for g in plan(tiny(name).spec, **options).groups):
        # GroupQueryAttention takes a padded batch only on a full-length cache.
        assert_parity(compiled.folder, reference(name), only=ONE_ROW)
        compiled = attnc.compile(tiny(name).spec, tmp_path / "out", without=["ring"], **options)
    assert_parity(compiled.folder, reference(name), only=SCENARIOS)


@pytest.mark.parametrize("name", WINDOWED)
def test_a_window_rules_out_the_maskless_form(name):
    with pytest.raises(attnc.AttncError, match="query 8 does not see key 0"):
        attnc.explain(tiny(name).spec, form="maskless")


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("mistral", "window(8)", "window(9)"),
        ("gemma2", "  softcap = 3\n", ""),
        ("gemma3", "  scale = 20 ** -0.5\n", ""),
        ("gemma3-multimodal", "factor = 8", "factor = 1"),
        ("gemma4-e", "proportional(", "rotary("),
        ("gemma4-31b", ", logit_cap = 30", ""),
        ("llama-yarn", "original = 64", "original = 64, scale = 1"),
        ("phi4", "always_long = false", "always_long = true"),
    ],
)
def test_the_tiny_models_show_a_mistake(name, old, new, tmp_path):
    compiled = edited(tiny(name), tmp_path, old, new)
    assert errors(compiled.folder, reference(name), only=["long prompt"])["long prompt"] > 0.02


def test_gpt2_settings(tmp_path):
    settings = {"n_inner": 96, "scale_attn_weights": False, "layer_norm_epsilon": 1e-2}
    settings |= {"activation_function": "relu", "tie_word_embeddings": False}
    model = make("gpt2", tmp_path / "gpt2", **settings)
    compiled = attnc.compile(model.spec, tmp_path / "out", capacity=64)
    assert_parity(compiled.folder, model.logits, only=["chunks"])
