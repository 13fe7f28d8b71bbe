"""The NumPy reference for operations that read one token's rows and no weight."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from attnc.ir import program as ops
from attnc.ir import runs
from attnc.ir.attention import Rotation
from attnc.ir.indices import Indices
from attnc.runtime.session import Array

_erf = np.vectorize(math.erf, otypes=[np.float64])
_FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "relu": lambda x: np.maximum(x, 0),
    "tanh": np.tanh,
    "sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "gelu": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: (
        x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))) / 2
    ),
    "softplus": lambda x: np.logaddexp(x, 0),
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "abs": np.abs,
    "floor": np.floor,
    "neg": np.negative,
}
_ARITHMETIC: dict[str, Callable[[Array, Array], Array]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "min": np.minimum,
    "max": np.maximum,
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
}


def within_rows(op: ops.Op, operands: Sequence[Array], width: int) -> Array:
    """[tokens, width] in float64."""
    x = operands[0]
    match op:
        case ops.Activation(name):
            return _FUNCTIONS[name](x)
        case ops.Elementwise(operator):
            return np.asarray(_ARITHMETIC[operator](x, operands[1]), np.float64)
        case runs.Numbers():
            return x[:, None].astype(np.float64)
        case Indices():
            return x[:, 0].astype(np.int64)
        case ops.Slice(start, per):
            parts = _runs(x, per or x.shape[1])
            result = parts[..., start : start + width // parts.shape[1]]
        case runs.Concat(heads):
            result = np.concatenate([_runs(y, y.shape[1] // heads) for y in operands], axis=-1)
        case runs.Spread(times, per):
            result = np.repeat(_runs(x, per), times, axis=1)
        case runs.Sum(per):
            result = _runs(x, per).sum(axis=-1)
        case runs.Max(per):
            result = _runs(x, per).max(axis=-1)
        case runs.Min(per):
            result = _runs(x, per).min(axis=-1)
        case runs.Softmax(per):
            powers = np.exp(_runs(x, per) - _runs(x, per).max(axis=-1, keepdims=True))
            result = powers / powers.sum(axis=-1, keepdims=True)
        case runs.TopK(count, per):
            result = among_largest(_runs(x, per), count).astype(np.float64)
        case runs.Rotate(rotation, per):
            result = rotated(_runs(x, per), rotation, operands[1][:, None])
        case _:
            raise NotImplementedError(op)
    return result.reshape(len(x), width)


def among_largest(x: Array, count: int) -> Array:
    """Whether each element is one of the `count` largest along the last axis."""
    return np.argsort(np.argsort(-x, kind="stable")) < count


def turned(x: Array, rope: Rotation | None, axes: Array | None) -> Array:
    """[heads, rows, head_dim], by each row's t, y and x. Without those, all count the rows."""
    if rope is None or axes is None:
        return rotated(x, rope)
    frequencies = np.array(rope.frequencies)
    angles = axes[:, list(rope.axes or [0])] * frequencies
    parts = zip(np.split(x, rope.parts, -1), np.split(angles, rope.parts, -1), strict=True)
    return np.concatenate([_by_angles(part, rope, own) for part, own in parts], axis=-1)


def rotated(x: Array, rope: Rotation | None, positions: Array | None = None) -> Array:
    """`positions` broadcasts over all axes but the last. By default the second axis counts them."""
    if rope is None:
        return x
    positions = np.arange(x.shape[1]) if positions is None else positions
    return _by_angles(x, rope, positions[..., None] * np.array(rope.frequencies))


def _by_angles(x: Array, rope: Rotation, angles: Array) -> Array:
    pairs = np.arange(angles.shape[-1])
    first, second = (2 * pairs, 2 * pairs + 1) if rope.interleaved else (pairs, pairs + len(pairs))
    moved = (x[..., first] + 1j * x[..., second]) * rope.scale * np.exp(1j * angles)
    result = x.copy()
    result[..., first], result[..., second] = moved.real, moved.imag
    return result


def _runs(x: Array, per: int) -> Array:
    return x.reshape(len(x), x.shape[1] // per, per)
