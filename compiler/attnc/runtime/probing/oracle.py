"""Attention as the ONNX specification words it, in float64."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from attnc.runtime.probing.models import Array


@dataclass(frozen=True)
class Attended:
    """`scores` has one array for each `qk_matmul_output_mode`."""

    result: Array
    keys: Array
    values: Array
    scores: tuple[Array, Array, Array, Array]


def attend(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    nonpad: Array | None = None,
    *,
    attributes: Mapping[str, Any],
) -> Attended:
    """Every tensor is [batch, heads, length, head_dim]."""
    past = 0
    if past_key is not None and past_value is not None:
        past = past_key.shape[2]
        k, v = np.concatenate([past_key, k], 2), np.concatenate([past_value, v], 2)
    keys, values = (np.repeat(x.astype(np.float64), q.shape[1] // k.shape[1], 1) for x in (k, v))
    raw = q.astype(np.float64) @ keys.swapaxes(2, 3) * attributes.get("scale", q.shape[3] ** -0.5)
    cap = attributes.get("softcap")
    capped = cap * np.tanh(raw / cap) if cap else raw
    masked = capped + bias(q.shape[2], k.shape[2], past, mask, nonpad, attributes)
    top = masked.max(-1, keepdims=True)
    weights = np.exp(masked - np.where(np.isfinite(top), top, 0))
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1)  # a row that sees no key stays 0
    return Attended(weights @ values, k, v, (raw, capped, masked, weights))


def bias(
    queries: int,
    keys: int,
    past: int,
    mask: Array | None,
    nonpad: Array | None,
    attributes: Mapping[str, Any],
) -> Array:
    """All that is added to the scores: -inf where a key is hidden."""
    lengths = np.full(1, keys) if nonpad is None else nonpad
    lengths = lengths.reshape(-1, 1, 1, 1)
    k = np.arange(keys)
    q = np.arange(queries)[:, None] + (past if nonpad is None else lengths - queries)
    visible = (k < lengths) & np.ones((queries, 1), bool)
    if attributes.get("is_causal"):
        visible = visible & (k <= q)
    if attributes.get("left_window_size", -1) >= 0:
        visible = visible & (q - k <= attributes["left_window_size"])
    added = np.where(visible, 0.0, -np.inf)
    if mask is None:
        return added
    given = np.where(mask, 0.0, -np.inf) if mask.dtype == bool else mask.astype(np.float64)
    short = [(0, 0)] * (mask.ndim - 1) + [(0, keys - mask.shape[-1])]
    return np.asarray(added + np.pad(given, short, constant_values=-np.inf))
