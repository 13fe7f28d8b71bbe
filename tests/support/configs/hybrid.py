"""Tiny configs of the families with convolutions, recurrences or latent attention."""

from tests.support.tiny_configs import family

_ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
_DELTA = {
    "num_hidden_layers": 4,
    "full_attention_interval": 3,
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
    "rope_parameters": _ROPE,
}
_MROPE = {"rope_parameters": _ROPE | {"mrope_section": [2, 1, 1], "mrope_interleaved": True}}
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_QWEN_EXPERTS = _ROUTED | {"num_experts": 6, "shared_expert_intermediate_size": 48}
_GROUPED = _ROUTED | {
    "n_routed_experts": 12,
    "n_group": 3,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
}
_LATENT = _GROUPED | {
    "num_hidden_layers": 3,
    "num_key_value_heads": 4,
    "kv_lora_rank": 24,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 12,
}
_LFM2 = {"num_hidden_layers": 4, "layer_types": ["conv", "conv", "full_attention", "conv"]}
_MAMBA = {"mamba_n_heads": 8, "mamba_n_groups": 2, "mamba_d_state": 12, "mamba_chunk_size": 16}
_NEMOTRON = {
    "num_hidden_layers": 5,
    "head_dim": 16,
    "mamba_num_heads": 6,
    "mamba_head_dim": 8,
    "ssm_state_size": 12,
    "n_groups": 2,
    "chunk_size": 16,
}
_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}


def _with_tower(model_type, name, text):
    return {
        "model_type": model_type,
        "architectures": [f"{name}ForConditionalGeneration"],
        "text_config": {key: value for key, value in text.items() if key != "architectures"},
        "vision_config": _TOWER | {"out_hidden_size": 64, "num_position_embeddings": 16},
        "tie_word_embeddings": text.get("tie_word_embeddings", False),
    }


_QWEN = family("qwen3_5_text", "Qwen3_5", **_DELTA | _MROPE)
_QWEN_MOE = family("qwen3_5_moe_text", "Qwen3_5Moe", **_DELTA | _MROPE | _QWEN_EXPERTS)

CONFIGS = {
    "qwen3_5": _with_tower("qwen3_5", "Qwen3_5", _QWEN | {"tie_word_embeddings": True}),
    "qwen3_5_text": _QWEN | {"attention_bias": True},
    "qwen3_5_moe": _with_tower("qwen3_5_moe", "Qwen3_5Moe", _QWEN_MOE),
    "qwen3_5_moe_text": _QWEN_MOE,
    "qwen3_next": family(
        "qwen3_next",
        "Qwen3Next",
        **_DELTA | _QWEN_EXPERTS,
        norm_topk_prob=False,
        mlp_only_layers=[1],
    ),
    "lfm2": family("lfm2", "Lfm2", **_LFM2, block_multiple_of=48, conv_bias=True),
    "lfm2_moe": family(
        "lfm2_moe",
        "Lfm2Moe",
        **_LFM2 | _ROUTED,
        num_experts=6,
        num_dense_layers=1,
        routed_scaling_factor=1.5,
    ),
    "granitemoehybrid": family(
        "granitemoehybrid",
        "GraniteMoeHybrid",
        **_MAMBA,
        num_hidden_layers=3,
        layer_types=["mamba", "attention", "mamba"],
        num_local_experts=6,
        shared_intermediate_size=48,
        position_embedding_type="nope",
        embedding_multiplier=3,
        residual_multiplier=0.7,
        attention_multiplier=0.4,
        logits_scaling=1.5,
    ),
    "granitemoehybrid-dense": family(
        "granitemoehybrid",
        "GraniteMoeHybrid",
        **_MAMBA,
        layer_types=["attention", "mamba"],
        num_local_experts=0,
        num_experts_per_tok=0,
        shared_intermediate_size=48,
        position_embedding_type="rope",
        attention_multiplier=0.25,
        mamba_proj_bias=True,
        time_step_limit=[0.05, 0.5],
        tie_word_embeddings=True,
    ),
    "nemotron_h": family(
        "nemotron_h",
        "NemotronH",
        **_NEMOTRON | _GROUPED,
        hybrid_override_pattern="M-*EM",
        moe_shared_expert_intermediate_size=48,
        moe_latent_size=24,
    ),
    "deepseek_v3": family(
        "deepseek_v3",
        "DeepseekV3",
        **_LATENT,
        q_lora_rank=32,
        first_k_dense_replace=1,
        n_shared_experts=2,
        rope_scaling={
            "type": "yarn",
            "factor": 8,
            "original_max_position_embeddings": 64,
            "mscale": 0.7,
            "mscale_all_dim": 1.0,
        },
    ),
    "glm4_moe_lite": family(
        "glm4_moe_lite", "Glm4MoeLite", **_LATENT, q_lora_rank=None, rope_interleave=False
    ),
}


def distribution(key, tensor, config):
    """States decay slowly and at different speeds, so a wrong decay shows many tokens later."""
    if key.endswith(("A_log", "dt_bias")):
        return -1.0, 0.7
    adds_one = config.model_type.startswith(("qwen3_5", "qwen3_next"))
    if adds_one and key.endswith("norm.weight") and "linear_attn" not in key:
        return (-1.0, 1.0) if key.endswith("model.norm.weight") else (0.0, 0.25)
    if key.endswith("embedding_norm.weight"):
        return 0.0, 1.0
    return None
