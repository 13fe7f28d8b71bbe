"""The probes of CausalConvWithState, and of LinearAttention, which is always given f32."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from attnc.runtime.probing.models import Array, NodeCase

_BATCH, _KEY_HEADS, _HEADS = 2, 2, 4


def convolution_case(
    normal: Callable[..., Array], typed: Callable[[Array], Array], tokens: int
) -> NodeCase:
    channels, taps = 8, 4
    x, past = normal(_BATCH, tokens, channels), normal(_BATCH, taps - 1, channels)
    weight, bias = normal(channels, 1, taps), normal(channels)
    window = np.concatenate([past, x], axis=1).astype(np.float64)
    total = bias.astype(np.float64)
    for tap in range(taps):
        total = total + window[:, tap : tap + tokens] * weight[:, 0, tap].astype(np.float64)
    outputs = [typed(total / (1 + np.exp(-total))), typed(window[:, tokens:])]
    attributes = {"channels_last": 1, "activation": "silu"}
    return NodeCase("CausalConvWithState", [x, weight, bias, past], outputs, attributes)


def linear_attention_cases() -> list[NodeCase]:
    """Both rules, one token and several, and heads on both sides of the kernels' size limits."""
    return [
        _case(tokens, key_dim, value_dim, delta=delta)
        for tokens in (1, 5)
        for key_dim, value_dim in ((16, 8), (128, 64))
        for delta in (False, True)
    ]


def _case(tokens: int, key_dim: int, value_dim: int, *, delta: bool) -> NodeCase:
    random, rows = np.random.default_rng(0), (_BATCH, tokens)
    query, key = random.normal(0, key_dim**-0.5, (2, *rows, _KEY_HEADS, key_dim))
    value = random.normal(size=(*rows, _HEADS, value_dim))
    decay, rate = -random.random((*rows, _HEADS)), random.random((*rows, _HEADS))
    past = state = random.normal(size=(_BATCH, _HEADS, key_dim, value_dim))
    results = []
    for t in range(tokens):
        q, k = (np.repeat(x[:, t, :, None], _HEADS // _KEY_HEADS, axis=1) for x in (query, key))
        state = state * np.exp(decay[:, t, :, None, None])
        update = value[:, t, :, None]
        if delta:
            update = rate[:, t, :, None, None] * (update - k @ state)
        state = state + k.swapaxes(2, 3) * update
        results.append(0.5 * q @ state)
    packed = [x.reshape(*rows, -1) for x in (query, key, value, np.stack(results, axis=1))]
    inputs = [*packed[:3], past, decay, *([rate] if delta else [])]
    rule = "gated_delta" if delta else "gated"
    return NodeCase(
        "LinearAttention",
        [x.astype(np.float32) for x in inputs],
        [x.astype(np.float32) for x in (packed[3], state)],
        {"q_num_heads": _KEY_HEADS, "kv_num_heads": _HEADS, "scale": 0.5, "update_rule": rule},
        domain="com.microsoft",
        in_place={1: 3},
    )
