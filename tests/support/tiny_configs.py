"""The configs of the tiny checkpoints, in the spelling of the published files."""

from tests.support import tiny_tokenizer as ids

WINDOW = 8
PATCH = 6  # pixels on a side of an image token
SAMPLES = 40  # in an audio token
IMAGE_TOKENS = 70  # the smallest budget that transformers' processor takes

_TOKENS = {
    "vocab_size": 384,
    "pad_token_id": ids.PAD,
    "eos_token_id": ids.STOP,
    "bos_token_id": ids.BOS,
}
_BASE = _TOKENS | {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}


def family(model_type, name, **settings):
    return _BASE | {"model_type": model_type, "architectures": [f"{name}ForCausalLM"]} | settings


def multimodal(model_type, name, text, **settings):
    architectures = [f"{name}ForConditionalGeneration"]
    return {
        "model_type": model_type,
        "architectures": architectures,
        "text_config": text,
    } | settings


def layer_types(pattern):
    return {
        "num_hidden_layers": len(pattern),
        "layer_types": [{"s": "sliding_attention", "F": "full_attention"}[c] for c in pattern],
        "sliding_window": WINDOW,
    }


def _llama(rope_type, **scaling):
    return family("llama", "Llama", rope_scaling={"rope_type": rope_type, **scaling})


_GEMMA3 = layer_types("sFs") | {
    "head_dim": 32,
    "num_key_value_heads": 1,
    "query_pre_attn_scalar": 20,
    "rope_theta": 1e3,
    "rope_local_base_freq": 100.0,
}
_GEMMA4 = (
    _BASE
    | layer_types("sFsF")
    | {
        "head_dim": 16,
        "global_head_dim": 32,
        "final_logit_softcapping": 30.0,
    }
)
_KEYS_AS_VALUES = {
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "use_bidirectional_attention": "vision",
}
_MEDIA_IDS = {
    "boi_token_id": ids.BEGIN_IMAGE,
    "image_token_id": ids.IMAGE,
    "eoi_token_id": ids.END_IMAGE,
    "boa_token_id": ids.BEGIN_AUDIO,
    "audio_token_id": ids.AUDIO,
    "eoa_token_index": ids.END_AUDIO,
    "video_token_id": ids.VIDEO,
}
_TOWER = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_VISION_TOWER = _TOWER | {"intermediate_size": 32, "patch_size": 2}
_GEMMA4_VISION = _VISION_TOWER | {
    "num_key_value_heads": 2,
    "head_dim": 16,
    "position_embedding_size": 16,
}

CONFIGS = {
    "llama": family("llama", "Llama", tie_word_embeddings=True, rms_norm_eps=1e-5),
    "llama-untied": _llama(
        "llama3",
        factor=8.0,
        low_freq_factor=1.0,
        high_freq_factor=4.0,
        original_max_position_embeddings=32,
    ),
    "llama-linear": _llama("linear", factor=4.0),
    "llama-yarn": _llama("yarn", factor=8.0, original_max_position_embeddings=64),
    "llama-biased": family(
        "llama", "Llama", attention_bias=True, mlp_bias=True, hidden_act="gelu", head_dim=32
    ),
    "mistral": family("mistral", "Mistral", sliding_window=WINDOW),
    "qwen2": family("qwen2", "Qwen2", tie_word_embeddings=True, sliding_window=WINDOW),
    "qwen2-windowed": family(
        "qwen2", "Qwen2", use_sliding_window=True, sliding_window=WINDOW, max_window_layers=1
    ),
    "qwen3": family("qwen3", "Qwen3", tie_word_embeddings=True, head_dim=32),
    "phi3": family("phi3", "Phi3", num_key_value_heads=4, sliding_window=WINDOW),
    # Its longrope bounds the capacity at 256.
    "phi4": family(
        "phi3",
        "Phi3",
        tie_word_embeddings=True,
        partial_rotary_factor=0.75,
        sliding_window=1024,
        original_max_position_embeddings=256,
        rope_scaling={
            "type": "longrope",
            "short_factor": [1.0, 1.1, 1.3, 1.6, 2.0, 2.5],
            "long_factor": [1.5, 2.0, 3.0, 4.0, 6.0, 8.0],
        },
    ),
    "gemma2": family(
        "gemma2",
        "Gemma2",
        head_dim=32,
        sliding_window=WINDOW,
        query_pre_attn_scalar=20,
        attn_logit_softcapping=3.0,
    ),
    "gemma3": family("gemma3_text", "Gemma3", **_GEMMA3),
    "gemma3-multimodal": multimodal(
        "gemma3",
        "Gemma3",
        _BASE | _GEMMA3 | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        vision_config=_VISION_TOWER | {"image_size": 4, "vision_use_head": False},
        mm_tokens_per_image=4,
        boi_token_index=ids.BEGIN_IMAGE,
        image_token_index=ids.IMAGE,
        eoi_token_index=ids.END_IMAGE,
    ),
    "gemma4-e": multimodal(
        "gemma4",
        "Gemma4",
        _GEMMA4
        | layer_types("ssFsF")
        | {
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 32,
            "vocab_size_per_layer_input": _TOKENS["vocab_size"],
        },
        vision_config=_GEMMA4_VISION,
        audio_config=_TOWER | {"output_proj_dims": 32},
        **_MEDIA_IDS,
    ),
    "gemma4-31b": multimodal(
        "gemma4",
        "Gemma4",
        _GEMMA4 | _KEYS_AS_VALUES | {"hidden_size_per_layer_input": 0},
        vision_config=_GEMMA4_VISION,
        **_MEDIA_IDS,
    ),
    "gemma4": multimodal(
        "gemma4_unified",
        "Gemma4Unified",
        _GEMMA4 | _KEYS_AS_VALUES,
        vision_config={
            "patch_size": PATCH // 3,
            "pooling_kernel_size": 3,
            "mm_embed_dim": 96,
            "output_proj_dims": 96,
            "mm_posemb_size": 2 * IMAGE_TOKENS,
            "num_soft_tokens": IMAGE_TOKENS,
        },
        audio_config={"audio_embed_dim": SAMPLES},
        **_MEDIA_IDS,
    ),
    "gpt2": _TOKENS
    | {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "n_embd": 64,
        "n_head": 4,
        "n_layer": 2,
        "n_positions": 512,
    },
}
