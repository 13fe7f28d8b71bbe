"""The dense families. test_matrix.py compares every one with transformers, in CI."""

import re

import pytest

import attnc
from attnc.frontend.families.draft import draft
from tests.families import anatomy
from tests.support.configs.dense import CONFIGS
from tests.support.families import edited
from tests.support.parity import assert_parity, errors
from tests.support.tiny import tiny

MODEL_TYPES = sorted({config["model_type"] for config in CONFIGS.values()})


def assert_one_spec(settings, folder):
    """transformers spells out every default when it saves a config, in its newest spelling."""
    published = anatomy.checkpoint(folder / "published", settings)
    texts = []
    for source in (published, anatomy.resaved(published, folder / "saved")):
        written = draft(source / "config.json", ".")
        assert written.warnings == ()
        lines = written.text.splitlines()  # token ids are taken only where they are stated
        texts.append([x for x in lines if not re.search("stop_tokens|placeholders", x)])
    assert texts[0] == texts[1]


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_class_defaults(model_type, tmp_path):
    stated = {
        "mistral3": {"tie_word_embeddings": True},
        "qwen3_vl": {"vision_config": {"out_hidden_size": 4096}},  # its defaults do not fit
    }
    assert_one_spec({"model_type": model_type, **stated.get(model_type, {})}, tmp_path)


@pytest.mark.parametrize("name", CONFIGS)
def test_both_spellings(name, tmp_path):
    assert_one_spec(CONFIGS[name], tmp_path)


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("olmo", ", clip = 1", ""),
        ("glm4", ", interleaved = true", ""),
        ("hunyuan_v1_dense", "rotary(base = ", "rotary(base = 0.1 * "),
        ("falcon-rw", " * 16 ** -0.5", ""),
        ("gpt_neox", "fraction = 0.5", "fraction = 1"),
        ("mistral3-ministral", "beta = 0.5", "beta = 0"),
    ],
)
def test_a_family_is_right_and_its_checkpoint_shows_a_mistake(name, old, new, tmp_path):
    model, only = tiny(name), ["long prompt"]
    right = attnc.compile(model.spec, tmp_path / "right", capacity=64)
    assert_parity(right.folder, model.logits, only=only)
    wrong = edited(model, tmp_path, old, new)
    assert errors(wrong.folder, model.logits, only=only)["long prompt"] > 0.02
    assert right.warnings == ()
    assert wrong.warnings or name == "falcon-rw"  # `compile` does not compare biases


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "mistral3", "lfm2_vl"])
def test_the_summary_says_that_only_the_text_decoder_is_compiled(name, tmp_path):
    assert "the text decoder alone" in str(attnc.compile(tiny(name).spec, tmp_path))


@pytest.mark.matrix
@pytest.mark.parametrize("name", CONFIGS)
def test_each_verifies_when_shrunk(name):
    verdict = attnc.verify(tiny(name).spec, shrink=True)
    assert verdict.passed, str(verdict)


@pytest.mark.hub
@pytest.mark.matrix
def test_pythia_on_its_real_weights(tmp_path):
    verdict = attnc.verify(attnc.init("EleutherAI/pythia-70m", tmp_path / "pythia.kv"))
    assert verdict.passed, str(verdict)
