"""Dense families and text decoders, with the keys of the published files and unusual values."""

from tests.support import tiny_tokenizer as ids
from tests.support.tiny_configs import WINDOW, family, layer_types, multimodal


def _without(config, *keys):
    return {key: value for key, value in config.items() if key not in keys}


def _falcon(**settings):
    config = family("falcon", "Falcon", layer_norm_epsilon=1e-2, **settings)
    return _without(config, "intermediate_size", "num_key_value_heads")


def _gpt_neox(**settings):
    return _without(family("gpt_neox", "GPTNeoX", **settings), "num_key_value_heads")


def _text(model_type, **settings):
    return _without(family(model_type, "", **settings), "architectures")


_YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 16}
_MINISTRAL3 = {
    "head_dim": 32,
    "rope_parameters": _YARN
    | {"rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5},
}
_PIXTRAL = {
    "model_type": "pixtral",
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "head_dim": 16,
    "image_size": 8,
    "patch_size": 2,
}
_QWEN_VISION = {
    "depth": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_heads": 2,
    "out_hidden_size": 64,
    "patch_size": 2,
}
_QWEN_IDS = {
    "image_token_id": ids.IMAGE,
    "video_token_id": ids.VIDEO,
    "vision_start_token_id": ids.BEGIN_IMAGE,
    "vision_end_token_id": ids.END_IMAGE,
}

CONFIGS = {
    "smollm3": family(
        "smollm3",
        "SmolLM3",
        num_hidden_layers=3,
        no_rope_layer_interval=2,
        rope_theta=1e3,
        use_sliding_window=True,
        sliding_window=WINDOW,
    ),
    "olmo": family("olmo", "Olmo", clip_qkv=1.0),
    "olmo2": family("olmo2", "Olmo2", rms_norm_eps=1e-2, attention_bias=True),
    "olmo3": family("olmo3", "Olmo3", rope_theta=5e5, rope_scaling=_YARN, **layer_types("sFs")),
    "cohere2": family(
        "cohere2",
        "Cohere2",
        logit_scale=0.5,
        position_embedding_type="rope_gptj",
        use_parallel_block=True,
        **layer_types("sFs"),
    ),
    "granite": family(
        "granite",
        "Granite",
        attention_multiplier=0.15,
        embedding_multiplier=3.0,
        residual_multiplier=0.6,
        logits_scaling=1.5,
        attention_bias=True,
        mlp_bias=True,
    ),
    "gemma": family("gemma", "Gemma", head_dim=32, num_key_value_heads=1, hidden_act="gelu"),
    "phi": family("phi", "Phi", partial_rotary_factor=0.4, qk_layernorm=True),
    "starcoder2": family(
        "starcoder2", "Starcoder2", sliding_window=WINDOW, norm_epsilon=1e-2, mlp_type="default"
    ),
    "glm": family("glm", "Glm", head_dim=32),
    "glm4": family("glm4", "Glm4", head_dim=16, attention_bias=False, rope_scaling=_YARN),
    "ernie4_5": family("ernie4_5", "Ernie4_5", head_dim=32, use_bias=True),
    "hunyuan_v1_dense": family(
        "hunyuan_v1_dense",
        "HunYuanDenseV1",
        head_dim=32,
        use_qk_norm=True,
        rope_theta=100.0,
        rope_scaling={"type": "dynamic", "alpha": 10.0, "factor": 1.0},
    ),
    "internlm3": family(
        "internlm3",
        "Llama",
        head_dim=16,
        qkv_bias=True,
        bias=True,
        rope_scaling={"rope_type": "dynamic", "factor": 6.0},
    ),
    "nemotron": family("nemotron", "Nemotron", norm_eps=1e-2, mlp_bias=True),
    "gpt_neox": _gpt_neox(rotary_pct=0.5, rotary_emb_base=100),
    "gpt_neox-sequential": _gpt_neox(use_parallel_residual=False, tie_word_embeddings=True),
    "falcon-7b": _falcon(multi_query=True),
    "falcon-11b": _falcon(
        new_decoder_architecture=True, num_kv_heads=2, num_ln_in_parallel_attn=1, rope_theta=100.0
    ),
    "falcon-40b": _falcon(new_decoder_architecture=True, num_kv_heads=2),
    "falcon-rw": _falcon(multi_query=False, parallel_attn=False, alibi=True, bias=True),
    "ministral3": family("ministral3", "Ministral3", **_MINISTRAL3),
    "mistral3": multimodal(
        "mistral3",
        "Mistral3",
        _text("mistral", head_dim=16, sliding_window=None),
        vision_config=_PIXTRAL,
        image_token_index=ids.IMAGE,
        tie_word_embeddings=False,
    ),
    "mistral3-ministral": multimodal(
        "mistral3",
        "Mistral3",
        _text("ministral3", **_MINISTRAL3),
        vision_config=_PIXTRAL,
        image_token_index=ids.IMAGE,
        tie_word_embeddings=True,
    ),
    "qwen2_5_vl": _text(
        "qwen2_5_vl",
        rope_scaling={"type": "mrope", "mrope_section": [2, 3, 3]},
        tie_word_embeddings=True,
        vision_config=_QWEN_VISION | {"fullatt_block_indexes": [0]},
        **_QWEN_IDS,
    )
    | {"architectures": ["Qwen2_5_VLForConditionalGeneration"]},
    "lfm2_vl": multimodal(
        "lfm2_vl",
        "Lfm2Vl",
        _text("lfm2", num_hidden_layers=3, full_attn_idxs=[1], block_multiple_of=32),
        vision_config=_without(_PIXTRAL, "head_dim", "image_size")
        | {"model_type": "siglip2_vision_model", "num_patches": 16, "vision_use_head": False},
        projector_hidden_size=32,
        image_token_id=ids.IMAGE,
        max_tiles=10,
    ),
    "qwen3_vl": multimodal(
        "qwen3_vl",
        "Qwen3VL",
        _text(
            "qwen3_vl_text",
            head_dim=32,
            rope_scaling={
                "rope_type": "default",
                "mrope_section": [6, 5, 5],
                "mrope_interleaved": True,
            },
        ),
        vision_config=_QWEN_VISION
        | {"deepstack_visual_indexes": [0], "num_position_embeddings": 16},
        **_QWEN_IDS,
    ),
}


def distribution(key, tensor, config):
    if key.endswith("norm.weight") and config.model_type in ("gemma", "nemotron"):  # they add 1
        return (-1.0, 1.0) if key == "model.norm.weight" else (0.0, 0.25)
    if key.endswith(("ln_f.weight", "final_layer_norm.weight", "embedding_norm.weight")):
        return 0.0, 1.0
    return None
