"""Attention over one image's rows, with no cache."""

from __future__ import annotations

from dataclasses import replace

from attnc.emission.attention import masks
from attnc.emission.attention.kernels.standard import KernelEmitter
from attnc.emission.graph import Builder, Value
from attnc.emission.ops import rope
from attnc.emission.towers.grid import Grid
from attnc.ir.attention import Group
from attnc.lowering.towers import TowerAttention
from attnc.options import DType


def attend(
    b: Builder, op: TowerAttention, grid: Grid, element: DType, q: Value, k: Value, v: Value
) -> Value:
    """[rows, heads * head_dim] from operands of that layout."""
    group, kernel = op.group, op.kernel
    q = _rotated(b, group, grid, element, _heads(b, q, group.heads, group), group.heads)
    k = _rotated(b, group, grid, element, _heads(b, k, group.kv_heads, group), group.kv_heads)
    v = _heads(b, v, group.kv_heads, group)

    def some(queries: Value, places: Value) -> Value:
        mask = None
        if kernel.masked:
            pairs = masks.Grid(b("Unsqueeze", places, [0]), b("Unsqueeze", grid.places(), [0]))
            layout = masks.layout_for(kernel, group, element)
            mask = masks.build_mask(b, group, op.facts, pairs, layout)
        return KernelEmitter(b, group, element, kernel)(queries, k, v, mask).result

    width = group.heads * group.head_dim
    if not kernel.tile:
        return b("Reshape", some(q, grid.places()), [-1, width])

    count, size = grid.tiles(kernel.tile)

    def tile(index: Value, going: Value) -> list[Value]:
        first = b("Mul", index, size)
        # A Loop's results have one shape, so the last tile repeats the last query.
        places = grid.clipped(first, size)
        return [b("Identity", going), some(b("Gather", q, places, axis=2), places)]

    body = b.body("tile", tile, [Value("index", "i64", ()), Value("going", "bool", ())])
    results = b("Loop", b("Squeeze", count), b.const(True, "bool"), body=body)
    return b("Slice", b("Reshape", results, [-1, width]), [0], grid.count(), [0])


def _heads(b: Builder, x: Value, heads: int, group: Group) -> Value:
    return b("Transpose", b("Reshape", x, [1, -1, heads, group.head_dim]), perm=[0, 2, 1, 3])


def _rotated(b: Builder, group: Group, grid: Grid, element: DType, x: Value, heads: int) -> Value:
    """A head's parts lie one after another, so each can pass for a row of its own."""
    if not (whole := group.rope):
        return x
    angles, parts = grid.angles(whole, element), whole.parts
    if parts == 1:
        return rope.rotated(b, x, angles, whole, heads, group.head_dim)
    size = group.head_dim // parts
    part = replace(whole, frequencies=whole.frequencies[: len(whole.frequencies) // parts])
    x = rope.rotated(b, b("Reshape", x, [1, heads, -1, size]), angles, part, heads, size)
    return b("Reshape", x, [1, heads, -1, group.head_dim])
