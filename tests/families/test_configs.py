"""Class defaults and unusual settings, in both spellings, against what transformers builds."""

import pytest

from attnc.frontend.families.reader import stdlib_families
from tests.families import anatomy

FEW = {"num_hidden_layers": 7}
# GPT-2's modules have other names, and transformers cannot build a Ministral from its defaults.
APART = {"gpt2", "ministral"}
FILES = {"gemma", "gemma4", "gpt2", "llama", "phi3", "qwen"}
MODEL_TYPES = sorted(
    {name for name, path in stdlib_families().items() if path.stem in FILES} - APART
)
SLIDING, FULL = "sliding_attention", "full_attention"


def llama(**scaling):
    sizes = {"num_hidden_layers": 1, "max_position_embeddings": 32768}
    return {"model_type": "llama", "rope_theta": 25000, "rope_scaling": scaling, **sizes}


def yarn(**settings):
    return llama(
        **{"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 4096} | settings
    )


def phi3(kind="longrope", **scaling):
    short, long = ([1 + step * i for i in range(24)] for step in (0.05, 1.5))
    return {
        "model_type": "phi3",
        "num_hidden_layers": 1,
        "max_position_embeddings": 65536,
        "original_max_position_embeddings": 2048,
        "partial_rotary_factor": 0.5,
        "rope_scaling": {"type": kind, "short_factor": short, "long_factor": long, **scaling},
    }


SETTINGS = {
    "linear": llama(type="linear", factor=2.5),
    "llama3": llama(
        rope_type="llama3",
        factor=16.0,
        low_freq_factor=2.0,
        high_freq_factor=7.0,
        original_max_position_embeddings=2048,
    ),
    "yarn": yarn(),
    "yarn with its scale stated": yarn(attention_factor=0.9),
    "yarn with mscale": yarn(mscale=1.3, mscale_all_dim=0.6),
    "yarn with mscale alone": yarn(mscale=1.3),
    "yarn untruncated": yarn(truncate=False, beta_fast=20.0, beta_slow=2.0),
    "yarn with no factor": yarn(factor=None),
    "yarn with no original length": llama(rope_type="yarn", factor=2.0),
    "yarn with its original length on top": yarn() | {"original_max_position_embeddings": 1024},
    "proportional": llama(rope_type="proportional", partial_rotary_factor=0.3, factor=2.0),
    "partial": phi3() | {"rope_scaling": None},
    "longrope": phi3(),
    "longrope called su": phi3("su"),
    "longrope called yarn": phi3("yarn"),
    "longrope with a factor": phi3(factor=5.0),
    "longrope with its scale stated": phi3(attention_factor=1.4),
    "mistral with no window": FEW | {"model_type": "mistral", "sliding_window": None},
    "mistral with layer types": {
        "model_type": "mistral",
        "num_hidden_layers": 3,
        "head_dim": 128,
        "sliding_window": 100,
        "layer_types": [FULL, SLIDING, SLIDING],
    },
    "qwen3 with a window": FEW
    | {
        "model_type": "qwen3",
        "use_sliding_window": True,
        "sliding_window": 9,
        "max_window_layers": 3,
    },
    "gemma2 with no caps": FEW
    | {
        "model_type": "gemma2",
        "attn_logit_softcapping": None,
        "query_pre_attn_scalar": 144,
        "sliding_window": 33,
        "tie_word_embeddings": False,
    },
    "gemma3 with another pattern": FEW
    | {"model_type": "gemma3_text", "sliding_window_pattern": 3, "sliding_window": 20},
    "gemma4 with global heads but V of its own": FEW
    | {"model_type": "gemma4_text", "num_global_key_value_heads": 1, "global_head_dim": 128},
    "gemma4 unified with borrowers": {
        "model_type": "gemma4_unified_text",
        "num_hidden_layers": 12,
        "num_kv_shared_layers": 3,
        "use_double_wide_mlp": True,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 2,
        "rms_norm_eps": 1e-4,
    },
    "gemma4 with images and no audio": {
        "model_type": "gemma4_unified",
        "text_config": FEW,
        "vision_config": {"patch_size": 8},
    },
}


def check(settings, folder):
    published = anatomy.checkpoint(folder / "published", settings)
    reference = anatomy.weightless(published)
    for source in (published, anatomy.resaved(published, folder / "saved")):
        anatomy.assert_same(anatomy.model_from_init(source, source / "model.kv"), reference)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_class_defaults(model_type, tmp_path):
    source = anatomy.checkpoint(tmp_path, {"model_type": model_type})
    model = anatomy.model_from_init(source, tmp_path / "model.kv")
    anatomy.assert_same(model, anatomy.weightless(source))


@pytest.mark.parametrize("name", SETTINGS)
def test_settings(name, tmp_path):
    check(SETTINGS[name], tmp_path)
