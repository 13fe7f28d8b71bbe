"""Probes of the integer product, at the extremes that would saturate a 16-bit sum."""

from __future__ import annotations

import numpy as np

from attnc.lowering.hadamard import LARGEST_WEIGHT
from attnc.runtime.probing.models import Array, NodeCase


def integer_product_cases(random: np.random.Generator) -> list[NodeCase]:
    given: list[Array] = [np.array([-1, 0, 1], "f4"), np.array(1 / 127, "f4"), np.array(128, "u1")]
    inputs = NodeCase("QuantizeLinear", given, [np.array([1, 128, 255], np.uint8)])
    return [inputs, _product(random), _rounding(random)]


def _product(random: np.random.Generator) -> NodeCase:
    x = random.choice(np.array([1, 255], np.uint8), (3, 64))
    weights = random.choice(np.array([-LARGEST_WEIGHT, LARGEST_WEIGHT], np.int8), (64, 8))
    tokens, rows = (random.uniform(0.5, 1, shape).astype(np.float32) for shape in ((3, 1), 8))
    right = ((x - 128.0) @ weights * tokens * rows).astype(np.float32)
    inputs: list[Array] = [x, weights, tokens, rows, np.array(128, np.uint8)]
    return NodeCase("MatMulIntegerToFloat", inputs, [right], domain="com.microsoft")


def _rounding(random: np.random.Generator) -> NodeCase:
    """Scales of either sign, and a zero point for each column of each matrix."""
    left, codes = random.integers(0, 3, (4, 4)), random.integers(250, 256, (2, 1, 4, 8))
    scales, zeros = (
        random.choice([-2.0, 1.0], (2, 1, 1, 8)),
        random.integers(250, 256, (2, 1, 1, 8)),
    )
    right = (left - 1) @ (codes - zeros) * scales + 64
    given = left, 1.0, 1, codes, scales, zeros, 1.0, 64
    inputs = [np.asarray(x, "f4" if np.asarray(x).dtype.kind == "f" else "u1") for x in given]
    return NodeCase("QLinearMatMul", inputs, [right.astype(np.uint8)])
