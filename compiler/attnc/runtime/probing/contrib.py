"""Probes of what contrib builds and the int8 cache add. They start from the plain cases."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from attnc.emission.graph import ONNX_TYPE
from attnc.runtime.probing import oracle
from attnc.runtime.probing.models import Array, NodeCase

Typed = Callable[[Any], Array]  # rounds an array to the dtype


def read_only(borrowing: NodeCase) -> NodeCase:
    """Without the attribute, a release that lacks this would crash and not refuse."""
    attributes = {**borrowing.attributes, "q_norm_epsilon": 1e-6}
    return replace(borrowing, outputs=borrowing.outputs[:1], attributes=attributes)


def gqa_int8(random: np.random.Generator, typed: Typed, like: NodeCase) -> NodeCase:
    """An eighth token, on whole numbers so that the cache holds them exactly."""
    q = typed(random.normal(0, 0.02, (1, 4, 1, 16)))
    k, v = random.integers(-100, 100, (2, 1, 2, 8, 16)).astype(np.int8)
    right = oracle.attend(q, k, v, attributes={}).result
    new = [typed(x[:, :, -1].reshape(1, 1, -1)) for x in (k, v)]
    past = [x * (np.arange(8) < 7)[:, None] for x in (k, v)]
    counts, scale = [np.array([7], np.int32), np.array(8, np.int32)], np.ones(1, np.float32)
    scaling = dict.fromkeys(("k_quant_type", "v_quant_type"), "PER_TENSOR")
    return replace(
        like,
        inputs=[q.reshape(1, 1, -1), *new, *past, *counts, *[None] * 5, scale, scale],
        outputs=[typed(right.reshape(1, 1, -1)), k, v],
        attributes={**like.attributes, **scaling, "kv_cache_bit_width": 8},
        atol=100 * like.atol,
    )


def int8_cache(scatter: NodeCase) -> list[NodeCase]:
    """Rounding that saturates, the write, and the way back."""
    rows = np.array([-300, -2.75, 0.25, 126.5, 300], np.float32)
    codes = np.array([-128, -3, 0, 126, 127], np.int8)
    given: list[Array] = [rows, np.ones((), rows.dtype), np.zeros((), np.int8)]

    def whole(array: Any) -> Any:
        return array if array.dtype == np.int64 else (array * 20).astype(np.int8)

    return [
        NodeCase("QuantizeLinear", given, [codes], opset=24, constants=(1, 2)),
        replace(
            scatter,
            inputs=[*map(whole, scatter.inputs)],
            outputs=[*map(whole, scatter.outputs)],
        ),
        NodeCase("Cast", [codes], [codes.astype(np.float32)], {"to": ONNX_TYPE["f32"]}),
    ]


def skip_norm(random: np.random.Generator, typed: Typed, like: NodeCase) -> NodeCase:
    """The mean square is far beyond f16, as in a real residual stream."""
    x, skip = (typed(8 * random.integers(-100, 100, (3, 64))) for _ in range(2))
    scale = typed(random.normal(1, 0.1, 64))
    total = x.astype(np.float64) + skip.astype(np.float64)
    normed = total / np.sqrt(np.mean(total**2, -1, keepdims=True)) * scale.astype(np.float64)
    return replace(
        like,
        op="SkipSimplifiedLayerNormalization",
        inputs=[x, skip, scale],
        outputs=[typed(normed), None, None, typed(total)],
        attributes={"epsilon": 1e-6},
        in_place={},
    )
