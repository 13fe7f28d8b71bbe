"""The convolution and the recurrence in NumPy, over one whole sequence."""

from __future__ import annotations

import numpy as np

from attnc.ir.recurrent import Recur
from attnc.runtime.session import Array


def convolved(x: Array, weight: Array) -> Array:
    """`x` is [tokens, channels] and `weight` is [channels, 1, taps]."""
    taps = weight.shape[-1]
    padded = np.pad(x, ((taps - 1, 0), (0, 0)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, taps, axis=0)
    return np.asarray(np.einsum("tck,ck->tc", windows, weight[:, 0]))


def recurred(
    op: Recur, query: Array, key: Array, value: Array, decay: Array, rate: Array | None = None
) -> Array:
    """Each operand is [tokens, width]."""
    query, key = (
        np.repeat(x.reshape(len(x), op.key_heads, -1), op.heads // op.key_heads, axis=1)
        for x in (query, key)
    )
    value = value.reshape(len(value), op.heads, -1)
    state = np.zeros((op.heads, op.key_dim, op.value_dim))
    result = np.empty(value.shape)
    for t, update in enumerate(value):
        state *= np.exp(decay[t])[:, None, None]
        if rate is not None:
            update = rate[t][:, None] * (update - np.einsum("hk,hkv->hv", key[t], state))
        state += key[t][:, :, None] * update[:, None, :]
        result[t] = op.scale * np.einsum("hk,hkv->hv", query[t], state)
    return result.reshape(len(result), -1)
