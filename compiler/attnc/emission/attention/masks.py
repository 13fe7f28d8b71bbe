"""A group's mask and bias as ONNX operators, over given query and key positions."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from attnc.emission.attention.blocks import BlockIds
from attnc.emission.graph import Builder, Element, Value
from attnc.ir import masks as m
from attnc.ir.attention import Group
from attnc.ir.proofs import MaskFacts, UncachedFacts
from attnc.lowering.attention.schedule import Kernel
from attnc.options import DType

_OPERATORS = {"+": "Add", "-": "Sub", "*": "Mul", "/": "Div", "min": "Min", "max": "Max"}
_COMPARISONS = {"<": "Less", "<=": "LessOrEqual", "==": "Equal"}
_LARGEST_F16_BIAS = 6e4
_LARGEST_F32 = 3e38


@dataclass(frozen=True)
class Grid:
    """Positions, each [rows or 1, count]. `valid` says which key slots hold a token at all.

    If `tiled`, each row of the batch has several rows here, one after another.
    """

    queries: Value
    keys: Value
    valid: Value | None = None
    tiled: bool = False


@dataclass(frozen=True)
class Layout:
    """How the kernel wants its mask. `element` is bool only where there is no bias.

    `folded` has a row for each query of each head that shares a KV head. A kernel that
    `broadcasts` one query's row needs no copies of it. A bias may be `shifted` by a constant for
    each query where only the softmax of the keys sees it.
    """

    element: Element
    folded: bool
    broadcasts: bool = False
    shifted: bool = True


@dataclass(frozen=True)
class Mask:
    """Hidden keys are False or -inf. `seen` marks the queries that see a key, if some may not."""

    value: Value
    seen: Value | None
    layout: Layout


def layout_for(
    kernel: Kernel, group: Group, dtype: DType, *, shared: bool = True, sinks: bool = False
) -> Layout:
    """A shared mask is additive, which spares every node that reads it a conversion."""
    if kernel.operator == "MatMul":
        return Layout("f32", kernel.folded, broadcasts=kernel.single)
    shifted = not (sinks or group.scores == "masked")
    return Layout(dtype if shared or group.bias else "bool", kernel.folded, shifted=shifted)


def build_mask(
    b: Builder,
    group: Group,
    facts: MaskFacts | UncachedFacts,
    grid: Grid,
    layout: Layout,
    blocks: BlockIds | None = None,
) -> Mask:
    """Only a mask or a bias that speaks of blocks needs `blocks`."""
    emitter = _Emitter(b, blocks, grid, group.heads)
    predicate = m.CAUSAL if facts.causal else group.mask
    if not {m.Q, m.K} <= set(m.walk(predicate)):
        # The kernel wants a full query axis and key axis. The proofs make this term redundant.
        whole = m.Logic("or", m.CAUSAL, m.Not(m.CAUSAL))
        predicate = m.Logic("and", predicate, whole)
    visible = emitter.truth(predicate)
    if grid.valid:
        visible = b("And", visible, b("Unsqueeze", grid.valid, [1, 2]))

    def arrange(value: Value, by_head: bool) -> Value:
        sharing = group.heads // group.kv_heads
        if not layout.folded or (layout.broadcasts and not by_head):
            return value
        if by_head:
            shape = b("Concat", [0, group.kv_heads, -1], b("Shape", value, start=3), axis=0)
            return b("Reshape", value, shape)
        return b("Tile", value, [1, 1, sharing, 1])

    value = (
        visible if layout.element == "bool" else _additive(b, emitter, group.bias, visible, layout)
    )
    seen = None
    if not facts.sees_self:
        count = b("ReduceMax", b.cast(visible, "i64"), [3])
        seen = b("Less", 0, arrange(count, m.varies_by_head(predicate)))
    return Mask(arrange(value, m.varies_by_head(predicate, group.bias)), seen, layout)


def _additive(
    b: Builder, emitter: _Emitter, bias: m.Term | None, visible: Value, layout: Layout
) -> Value:
    if not bias:
        # Where has no kernel in bf16. By way of f16, a long prompt's mask takes the least memory.
        element = "f16" if layout.element == "bf16" else layout.element
        value = b("Where", visible, b.const(0.0, element), b.const(-math.inf, element))
        return value if element == layout.element else b.cast(value, layout.element)
    shown = emitter.number(bias, "f32")
    if layout.element != "f32" and layout.shifted:
        # Softmax ignores a shift, and this one puts the keys that matter where 16 bits are finest.
        lowest = b("Where", visible, shown, b.const(-_LARGEST_F32, "f32"))
        shown = b("Sub", shown, b("ReduceMax", lowest, [3]))
    if layout.element == "f16":
        # A bias that rounded to -inf would hide a key that the mask shows.
        limits = b.const(-_LARGEST_F16_BIAS, "f32"), b.const(_LARGEST_F16_BIAS, "f32")
        shown = b("Clip", shown, *limits)
    value = b("Where", visible, shown, b.const(-math.inf, "f32"))
    return value if layout.element == "f32" else b.cast(value, layout.element)


class _Emitter:
    """Values broadcast as [rows, heads, queries, keys]."""

    def __init__(self, b: Builder, blocks: BlockIds | None, grid: Grid, heads: int) -> None:
        self._b = b
        self._blocks = blocks
        self._grid = grid
        self._heads = heads
        self.truth = functools.cache(self._truth)
        self.number = functools.cache(self._number)

    def _truth(self, node: m.Predicate) -> Value:
        b = self._b
        match node:
            case m.Truth(value):
                return b.const(value, "bool")
            case m.Not(operand):
                return b("Not", self.truth(operand))
            case m.Logic(operator, left, right):
                return b(operator.title(), self.truth(left), self.truth(right))
            case m.Compare(operator, left, right):
                sides = (self.number(side, "i64") for side in _keys_apart(left, right))
                return b(_COMPARISONS[operator], *sides)
            case m.SameBlock(blocks):
                # Outside a block a query's id is 0 and a key's is below it, so they never match.
                query = b("Max", self._block_ids(blocks, self._grid.queries), 0)
                key = self._block_ids(blocks, self._grid.keys)
                key = b("Where", b("Less", 0, key), key, -1)
                return b("Equal", b("Unsqueeze", query, [1, 3]), b("Unsqueeze", key, [1, 2]))

    def _block_ids(self, blocks: m.Blocks, positions: Value) -> Value:
        assert self._blocks
        if not self._grid.tiled:
            return self._blocks.at(blocks, positions)
        b = self._b
        by_row = b("Reshape", positions, b("Concat", self._blocks.batch(), [-1], axis=0))
        return b("Reshape", self._blocks.at(blocks, by_row), b("Shape", positions))

    def _number(self, node: m.Term, element: Element) -> Value:
        b = self._b
        if isinstance(node, m.Number):
            return b.const(node.value if element == "i64" else float(node.value), element)
        if element == "f32" and m.is_whole(node):
            return b.cast(self.number(node, "i64"), "f32")
        match node:
            case m.Variable("q"):
                return b("Unsqueeze", self._grid.queries, [1, 3])
            case m.Variable("k"):
                return b("Unsqueeze", self._grid.keys, [1, 2])
            case m.Variable():
                return b.const([[[[head]] for head in range(self._heads)]])
            case m.PerHead(values):
                return b.const([[[[value]] for value in values[: self._heads]]], element)
            case m.Select(condition, then, otherwise):
                choices = self.number(then, element), self.number(otherwise, element)
                return b("Where", self.truth(condition), *choices)
            case m.Arithmetic(operator, left, right):
                x, y = self.number(left, element), self.number(right, element)
                if operator == "%":
                    return b("Mod", x, y)
                if operator == "//":  # ONNX's Div rounds towards zero
                    return b("Div", b("Sub", x, b("Mod", x, y)), y)
                if operator in ("min", "max") and element == "i64":
                    # Before ORT 1.32, Min and Max misorder int64 values that differ by 2**31.
                    return b("Where", b("Less", x, y), *((x, y) if operator == "min" else (y, x)))
                return b(_OPERATORS[operator], x, y)


def _keys_apart(left: m.Term, right: m.Term) -> tuple[m.Term, m.Term]:
    """The same comparison with the terms in k on the left, so one operator spans the whole grid."""
    sides: tuple[list[tuple[bool, m.Term]], list[tuple[bool, m.Term]]] = [], []
    for added, term in (*_summands(left, True), *_summands(right, False)):
        if m.K in m.walk(term):
            sides[0].append((added, term))
        else:
            sides[1].append((not added, term))
    return _sum(sides[0]), _sum(sides[1])


def _summands(term: m.Term, added: bool) -> Iterator[tuple[bool, m.Term]]:
    if isinstance(term, m.Arithmetic) and term.operator in ("+", "-"):
        yield from _summands(term.left, added)
        yield from _summands(term.right, added == (term.operator == "+"))
    else:
        yield added, term


def _sum(summands: list[tuple[bool, m.Term]]) -> m.Term:
    """A balanced tree, so that a long sum is no deeper than it was."""
    if len(summands) > 2:
        middle = len(summands) // 2
        return m.Arithmetic("+", _sum(summands[:middle]), _sum(summands[middle:]))
    ordered = sorted(summands, key=lambda summand: not summand[0])
    total: m.Term = ordered.pop(0)[1] if ordered and ordered[0][0] else m.Number(0)
    for added, term in ordered:
        total = m.Arithmetic("+" if added else "-", total, term)
    return total
