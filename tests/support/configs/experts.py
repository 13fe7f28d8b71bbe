"""Tiny configs of the families with experts."""

from tests.support.tiny_configs import CONFIGS as DENSE
from tests.support.tiny_configs import WINDOW, family, layer_types, multimodal

_QWEN = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
_LOCAL = {"num_local_experts": 6, "num_experts_per_tok": 2}
_GEMMA4 = DENSE["gemma4-31b"]
_LLAMA4 = _LOCAL | {
    "head_dim": 16,
    "num_hidden_layers": 4,
    "intermediate_size_mlp": 128,
    "attention_chunk_size": WINDOW,
    "floor_scale": 4,
    "attn_scale": 0.5,
}

CONFIGS = {
    "gemma4-26b": _GEMMA4
    | {
        "text_config": _GEMMA4["text_config"]
        | {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 3}
        | {"moe_intermediate_size": 32}
    },
    "gpt_oss": family(
        "gpt_oss", "GptOss", head_dim=16, swiglu_limit=1.5, **_LOCAL | layer_types("sF")
    ),
    "qwen3_moe": family("qwen3_moe", "Qwen3Moe", head_dim=32, norm_topk_prob=True, **_QWEN),
    "qwen3_moe-mixed": family(
        "qwen3_moe",
        "Qwen3Moe",
        num_hidden_layers=4,
        decoder_sparse_step=2,
        mlp_only_layers=[1],
        use_sliding_window=True,
        sliding_window=WINDOW,
        **_QWEN,
    ),
    "qwen2_moe": family(
        "qwen2_moe",
        "Qwen2Moe",
        shared_expert_intermediate_size=48,
        use_sliding_window=True,
        sliding_window=WINDOW,
        **_QWEN,
    ),
    "mixtral": family("mixtral", "Mixtral", sliding_window=WINDOW, **_LOCAL),
    "granitemoe": family(
        "granitemoe",
        "GraniteMoe",
        tie_word_embeddings=True,
        embedding_multiplier=3.0,
        residual_multiplier=0.6,
        attention_multiplier=0.2,
        logits_scaling=1.5,
        **_LOCAL,
    ),
    "phimoe": family(
        "phimoe",
        "Phimoe",
        attention_bias=True,
        lm_head_bias=True,
        router_jitter_noise=0.3,
        original_max_position_embeddings=256,
        rope_scaling={
            "type": "longrope",
            "original_max_position_embeddings": 256,
            "short_factor": [1 + i / 4 for i in range(8)],
            "long_factor": [2.0 + i for i in range(8)],
            "short_mscale": 1.3,
            "long_mscale": 1.6,
        },
        **_LOCAL,
    ),
    "llama4_text": family("llama4_text", "Llama4", interleave_moe_layer_step=2, **_LLAMA4),
    "llama4": multimodal(
        "llama4",
        "Llama4",
        family("llama4_text", "Llama4", **_LLAMA4)
        | {
            "no_rope_layers": [1, 0, 1, 0],
            "layer_types": ["chunked_attention"] * 2 + ["full_attention"] * 2,
            "use_qk_norm": False,
        },
        vision_config={
            "hidden_size": 32,
            "intermediate_size": 128,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "image_size": 8,
            "patch_size": 2,
            "vision_output_dim": 32,
            "projector_input_dim": 32,
            "projector_output_dim": 32,
        },
    ),
}


def distribution(key, tensor, config):
    if key.endswith("router.scale"):  # which undoes the router's division by the root of its size
        return len(tensor) ** 0.5, 2.0
    if key.endswith("sinks"):
        return 1.0, 1.5
    return None
