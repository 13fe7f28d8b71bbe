"""The named rules for what the tokens of one image see. Implementations differ in this."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Literal, get_args

import numpy as np

from attnc.runtime.session import Array

ImageRule = Literal["causal", "within_window", "within_window_and_global", "everywhere"]
IMAGE_RULES: tuple[ImageRule, ...] = get_args(ImageRule)


def visibility(
    rule: ImageRule, ids: Sequence[int], block_tokens: Collection[int], window: int
) -> tuple[Array, Array]:
    """bool [query, key] for the windowed layers, and for the global ones."""
    inside = np.isin(ids, list(block_tokens))
    run = np.cumsum(~inside)
    block = inside[:, None] & inside & (run[:, None] == run)
    causal = np.tri(len(ids), dtype=bool)
    near = ~np.tri(len(ids), k=-window, dtype=bool)
    return {
        "causal": (near & causal, causal),
        "within_window": (near & (causal | block), causal),
        "within_window_and_global": (near & (causal | block), causal | block),
        "everywhere": ((near & causal) | block, causal | block),
    }[rule]
