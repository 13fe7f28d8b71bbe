"""The shapes that a node gives, for one step of known size.

Shapes follow from counts and positions, so the small integer tensors are computed too.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnc.emission.graph import ELEMENTS, Element, Node, element_bytes

_MOST_COMPUTED = 1 << 21  # elements
_NOTHING = np.dtype([])  # an array of it has a shape and takes no memory


class UnknownShapeError(Exception):
    """A shape depends on the model's own numbers."""


@dataclass(frozen=True)
class Sketch:
    """A tensor's shape and type, and its numbers if they are known."""

    shape: tuple[int, ...]
    element: Element
    data: NDArray[Any] | None = None

    @staticmethod
    def of(data: Any, element: Element = "i64") -> Sketch:
        return Sketch(np.shape(data), element, np.asarray(data))

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * element_bytes(self.element)

    @property
    def numbers(self) -> list[int]:
        if self.data is None:
            raise UnknownShapeError
        return [int(number) for number in self.data.flat]


Inputs = Sequence[Sketch | None]
_Rule = Callable[..., Sketch | list[Sketch]]
_RULES: dict[str, _Rule] = {}


def infer(node: Node, inputs: Inputs) -> list[Sketch]:
    """One for each output. An operator without a rule is taken to give its first input's shape."""
    first = inputs[0]
    assert first
    rule = _RULES.get(node.op)
    found = rule(node, *inputs) if rule else [replace(first, data=None)] * len(node.outputs)
    return found if isinstance(found, list) else [found]


def _rule(*ops: str) -> Callable[[_Rule], _Rule]:
    def register(function: _Rule) -> _Rule:
        _RULES.update(dict.fromkeys(ops, function))
        return function

    return register


def _computed(
    shape: Sequence[int], element: Element, function: Callable[..., Any], *inputs: Sketch
) -> Sketch:
    known = all(x.data is not None for x in inputs) and math.prod(shape) <= _MOST_COMPUTED
    return Sketch(
        tuple(shape), element, np.asarray(function(*(x.data for x in inputs))) if known else None
    )


def _viewed(x: Sketch, view: Callable[[NDArray[Any]], NDArray[Any]]) -> Sketch:
    return _computed(view(np.empty(x.shape, _NOTHING)).shape, x.element, view, x)


def _with(shape: Sequence[int], axis: int, *sizes: int) -> tuple[int, ...]:
    axis %= len(shape)
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def _divide(x: Any, y: Any) -> Any:
    """ONNX rounds integers toward zero."""
    return np.fix(x / y).astype(np.int64) if x.dtype.kind == "i" else x / y


_BOOLEAN: dict[str, Callable[..., Any]] = {
    "Equal": np.equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Xor": np.logical_xor,
    "Not": np.logical_not,
    "IsNaN": np.isnan,
}
_NUMERIC: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": _divide,
    "Mod": np.mod,
    "Pow": np.power,
    "Neg": np.negative,
    "Abs": np.abs,
    "Sign": np.sign,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Identity": np.asarray,
    "Where": np.where,
    "Max": lambda *xs: functools.reduce(np.maximum, xs),
    "Min": lambda *xs: functools.reduce(np.minimum, xs),
}
_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "ReduceSum": np.sum,
    "ReduceMean": np.mean,
    "ReduceMax": np.max,
    "ReduceMin": np.min,
}


@_rule(*_BOOLEAN, *_NUMERIC)
def _elementwise(node: Node, *xs: Sketch) -> Sketch:
    element = "bool" if node.op in _BOOLEAN else xs[-1 if node.op == "Where" else 0].element
    shape = np.broadcast_shapes(*(x.shape for x in xs))
    return _computed(shape, element, (_BOOLEAN | _NUMERIC)[node.op], *xs)


@_rule("Clip")
def _clip(_: Node, x: Sketch, low: Sketch | None = None, high: Sketch | None = None) -> Sketch:
    for bound, function in (low, np.maximum), (high, np.minimum):
        x = _computed(x.shape, x.element, function, x, bound) if bound else x
    return x


@_rule("Cast")
def _cast(node: Node, x: Sketch) -> Sketch:
    element = ELEMENTS[node.attributes["to"]]
    kind = bool if element == "bool" else float if "f" in element else np.int64
    return _computed(x.shape, element, lambda data: data.astype(kind), x)


@_rule(*_REDUCTIONS)
def _reduce(node: Node, x: Sketch, axes: Sketch | None = None) -> Sketch:
    rank, keep = len(x.shape), bool(node.attributes.get("keepdims", 1))
    over = tuple(axis % rank for axis in axes.numbers) if axes else tuple(range(rank))
    shape = [1 if i in over else size for i, size in enumerate(x.shape) if keep or i not in over]
    if not math.prod(x.shape):
        return Sketch(tuple(shape), x.element)
    reduce = functools.partial(_REDUCTIONS[node.op], axis=over, keepdims=keep)
    return _computed(shape, x.element, reduce, x)


@_rule("CumSum")
def _running_sum(node: Node, x: Sketch, axis: Sketch) -> Sketch:
    def summed(data: NDArray[Any]) -> NDArray[Any]:
        [along] = axis.numbers
        turned = (along,) if node.attributes.get("reverse") else ()
        total = np.flip(np.cumsum(np.flip(data, turned), along), turned)
        return total - data if node.attributes.get("exclusive") else total

    return _computed(x.shape, x.element, summed, x)


@_rule("Shape")
def _shape(node: Node, x: Sketch) -> Sketch:
    sizes = x.shape[node.attributes.get("start") : node.attributes.get("end")]
    return Sketch.of(np.array(sizes, np.int64))


@_rule("Size")
def _size(_: Node, x: Sketch) -> Sketch:
    return Sketch.of(math.prod(x.shape))


@_rule("Range")
def _range(_: Node, start: Sketch, stop: Sketch, step: Sketch) -> Sketch:
    return Sketch.of(np.arange(*start.numbers, *stop.numbers, *step.numbers), start.element)


@_rule("Reshape")
def _reshape(node: Node, x: Sketch, shape: Sketch) -> Sketch:
    literal = node.attributes.get("allowzero")
    sizes = [n if n or literal else x.shape[i] for i, n in enumerate(shape.numbers)]
    return _viewed(x, lambda data: data.reshape(sizes))


@_rule("Flatten")
def _flatten(node: Node, x: Sketch) -> Sketch:
    axis = node.attributes.get("axis", 1)
    sizes = math.prod(x.shape[:axis]), math.prod(x.shape[axis:])
    return _viewed(x, lambda data: data.reshape(sizes))


@_rule("Unsqueeze")
def _unsqueeze(_: Node, x: Sketch, axes: Sketch) -> Sketch:
    return _viewed(x, lambda data: np.expand_dims(data, tuple(axes.numbers)))


@_rule("Squeeze")
def _squeeze(_: Node, x: Sketch, axes: Sketch | None = None) -> Sketch:
    return _viewed(x, lambda data: data.squeeze(tuple(axes.numbers) if axes else None))


@_rule("Transpose")
def _transpose(node: Node, x: Sketch) -> Sketch:
    return _viewed(x, lambda data: data.transpose(node.attributes.get("perm")))


@_rule("Expand")
def _expand(_: Node, x: Sketch, shape: Sketch) -> Sketch:
    sizes = np.broadcast_shapes(x.shape, tuple(shape.numbers))
    return _viewed(x, lambda data: np.broadcast_to(data, sizes))


@_rule("Slice")
def _slice(
    _: Node,
    x: Sketch,
    starts: Sketch,
    ends: Sketch,
    axes: Sketch | None = None,
    steps: Sketch | None = None,
) -> Sketch:
    if any(bound and bound.data is None for bound in (starts, ends, axes, steps)):
        return x  # a check that passes, or at the worst a cut that keeps everything
    cuts = [slice(None)] * len(x.shape)
    for i, (start, end) in enumerate(zip(starts.numbers, ends.numbers, strict=True)):
        cuts[axes.numbers[i] if axes else i] = slice(start, end, steps.numbers[i] if steps else 1)
    return _viewed(x, lambda data: data[tuple(cuts)])


@_rule("Split")
def _split(node: Node, x: Sketch, sizes: Sketch | None = None) -> list[Sketch]:
    axis, count = node.attributes.get("axis", 0) % len(x.shape), len(node.outputs)
    # Sizes that come from the model's numbers, as a router's do, are taken to be even.
    known = sizes and sizes.data is not None
    lengths = sizes.numbers if sizes and known else [-(-x.shape[axis] // count)] * count
    ends = np.cumsum(lengths).tolist()
    cuts = (
        (*[slice(None)] * axis, slice(end - n, end)) for n, end in zip(lengths, ends, strict=True)
    )
    return [_viewed(x, operator.itemgetter(cut)) for cut in cuts]


@_rule("Concat")
def _concat(node: Node, *xs: Sketch) -> Sketch:
    axis = node.attributes["axis"]
    shape = _with(xs[0].shape, axis, sum(x.shape[axis] for x in xs))
    return _computed(shape, xs[0].element, lambda *parts: np.concatenate(parts, axis), *xs)


@_rule("Tile")
def _tile(_: Node, x: Sketch, repeats: Sketch) -> Sketch:
    shape = [size * count for size, count in zip(x.shape, repeats.numbers, strict=True)]
    return _computed(shape, x.element, np.tile, x, repeats)


@_rule("Pad")
def _pad(
    _: Node, x: Sketch, pads: Sketch, fill: Sketch | None = None, axes: Sketch | None = None
) -> Sketch:
    widths, half = [(0, 0)] * len(x.shape), len(pads.numbers) // 2
    for i in range(half):
        widths[axes.numbers[i] if axes else i] = pads.numbers[i], pads.numbers[half + i]
    shape = [size + sum(width) for size, width in zip(x.shape, widths, strict=True)]
    if np.min(widths) < 0:
        return Sketch(tuple(shape), x.element)
    return _computed(
        shape, x.element, lambda a, b: np.pad(a, widths, constant_values=b), x, fill or Sketch.of(0)
    )


@_rule("Gather")
def _gather(node: Node, x: Sketch, indices: Sketch) -> Sketch:
    axis = node.attributes.get("axis", 0)
    take = functools.partial(np.take, axis=axis, mode="wrap")
    return _computed(_with(x.shape, axis, *indices.shape), x.element, take, x, indices)


def _places(node: Node, data: NDArray[Any], indices: NDArray[Any]) -> tuple[NDArray[Any], ...]:
    axis = node.attributes.get("axis", 0)
    grid: list[NDArray[Any]] = list(np.indices(indices.shape, sparse=True))
    grid[axis] = indices % data.shape[axis]
    return tuple(grid)


@_rule("GatherElements")
def _gather_elements(node: Node, x: Sketch, indices: Sketch) -> Sketch:
    return _computed(indices.shape, x.element, lambda a, i: a[_places(node, a, i)], x, indices)


@_rule("ScatterElements")
def _scatter_elements(node: Node, x: Sketch, indices: Sketch, updates: Sketch) -> Sketch:
    def added(data: NDArray[Any], chosen: NDArray[Any], terms: NDArray[Any]) -> NDArray[Any]:
        np.add.at(result := data.copy(), _places(node, data, chosen), terms)
        return result

    if node.attributes.get("reduction") != "add":
        return replace(x, data=None)
    return _computed(x.shape, x.element, added, x, indices, updates)


@_rule("GatherND")
def _gather_nd(node: Node, x: Sketch, indices: Sketch) -> Sketch:
    used = node.attributes.get("batch_dims", 0) + indices.shape[-1]
    return Sketch((*indices.shape[:-1], *x.shape[used:]), x.element)


@_rule("GatherBlockQuantized")
def _quantised_rows(node: Node, codes: Sketch, indices: Sketch, scales: Sketch, *_: Any) -> Sketch:
    return Sketch((*indices.shape, codes.shape[1] * 8 // node.attributes["bits"]), scales.element)


@_rule("TopK")
def _top(node: Node, x: Sketch, count: Sketch) -> list[Sketch]:
    shape = _with(x.shape, node.attributes.get("axis", -1), *count.numbers)
    return [Sketch(shape, x.element), Sketch(shape, "i64")]


@_rule("Gemm")
def _gemm(node: Node, x: Sketch, matrix: Sketch, *_: Any) -> Sketch:
    return Sketch((x.shape[0], matrix.shape[0 if node.attributes.get("transB") else 1]), x.element)


@_rule("MatMul")
def _product(_: Node, x: Sketch, y: Sketch) -> Sketch:
    batch = np.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    return Sketch((*batch, *x.shape[-2:-1], *y.shape[1:][-1:]), x.element)


@_rule("MatMulNBits")
def _quantised_product(node: Node, x: Sketch, *_: Any) -> Sketch:
    return Sketch((*x.shape[:-1], node.attributes["N"]), x.element)


@_rule("RMSNormalization")
def _norm(_: Node, x: Sketch, scale: Sketch) -> Sketch:
    return Sketch(x.shape, scale.element)


@_rule("Attention")
def _attention(node: Node, q: Sketch, k: Sketch, v: Sketch, *rest: Sketch | None) -> list[Sketch]:
    past = rest[1] if len(rest) > 1 else None
    queries, keys = q.shape[-2], k.shape[-2] + (past.shape[2] if past else 0)
    flat = len(q.shape) == 3
    heads = node.attributes["q_num_heads"] if flat else q.shape[1]
    kv_heads = node.attributes["kv_num_heads"] if flat else k.shape[1]
    widths = [x.shape[-1] // (kv_heads if flat else 1) for x in (k, v)]
    shapes = [
        (*q.shape[:-1], widths[1] * (heads if flat else 1)),
        *((q.shape[0], kv_heads, keys, width) for width in widths),
        (q.shape[0], heads, queries, keys),
    ]
    return [Sketch(shape, q.element) for shape in shapes[: len(node.outputs)]]


@_rule("GroupQueryAttention")
def _grouped(node: Node, q: Sketch, k: Sketch | None, _: Any, *rest: Sketch) -> list[Sketch]:
    heads, kv_heads = node.attributes["num_heads"], node.attributes["kv_num_heads"]
    width = q.shape[2] if k else q.shape[2] // (heads + 2 * kv_heads) * heads
    return [Sketch((*q.shape[:2], width), q.element), *rest[:2]][: len(node.outputs)]


@_rule("CausalConvWithState")
def _convolution(_: Node, x: Sketch, weight: Sketch, bias: Any, state: Sketch) -> list[Sketch]:
    return [replace(x, data=None), replace(state, data=None)]


@_rule("LinearAttention")
def _recurrence(
    _: Node, q: Sketch, k: Sketch, v: Sketch, state: Sketch, *gates: Sketch
) -> list[Sketch]:
    return [v, state]


@_rule("QuantizeLinear")
def _quantise(_: Node, x: Sketch, *scale_and_zero: Sketch) -> Sketch:
    return Sketch(x.shape, "u8")
