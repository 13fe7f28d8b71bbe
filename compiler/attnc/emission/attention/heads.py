"""A layer's queries, keys and values, cut into heads and rotated."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from attnc.emission.graph import Builder, Value
from attnc.emission.ops.rope import Rope
from attnc.emission.step import Step
from attnc.ir.attention import Group

# [rows, size, heads * head_dim], or [rows, heads, size, head_dim].
Order = Literal["token", "head"]


@dataclass(frozen=True)
class Projections:
    """A layer's Q, K and V before rotation, each with a row for each token.

    A layer that borrows has no K and V. With `last_only`, Q has only each sequence's last token.
    With `packed`, `query` holds all three side by side, and has been `normed` head by head.
    """

    query: Value
    key: Value | None = None
    value: Value | None = None
    last_only: bool = False
    packed: bool = False
    normed: bool = False
    sinks: Value | None = None


@dataclass(frozen=True)
class Heads:
    """Q, K or V. If each row has a `single` token, both orders are the same numbers."""

    b: Builder
    value: Value
    count: int
    head_dim: int
    order: Order
    single: bool

    def by_head(self) -> Value:
        if self.order == "head":
            return self.value
        if self.single:
            return self.b("Reshape", self.value, [-1, self.count, 1, self.head_dim])
        split = self.b("Reshape", self.value, [0, 0, self.count, self.head_dim])
        return self.b("Transpose", split, perm=[0, 2, 1, 3])

    def by_token(self) -> Value:
        assert self.order == "token"
        return self.value


def split_heads(
    step: Step,
    group: Group,
    given: Projections,
    orders: tuple[Order, Order],
    *,
    single: bool,
    rotate: bool = True,
) -> list[Heads]:
    """Q, then K and V if any. `orders` are those of Q and of the other two.

    What is packed stays so for a kernel that rotates, or has nothing to rotate.
    """
    b, rope, size = step.b, step.shared(Rope), group.head_dim

    def stated(value: Value, *sizes: int) -> Value:
        if step.single:  # so that ORT can reuse the buffers of what follows
            value.element, value.shape = step.plan.target.dtype, ("batch", *sizes)
        return value

    def of_one(rows: Value, *sizes: int) -> Value:
        return stated(b("Reshape", rows, [-1, *sizes]), *sizes)

    def cut(rows: Value, count: int, order: Order, one: bool = single) -> Heads:
        if one:
            sizes = (1, count * size) if order == "token" else (count, 1, size)
            return Heads(b, of_one(rows, *sizes), count, size, order, one)
        if order == "token":
            return Heads(
                b, b("Reshape", rows, step.row_shape(count * size)), count, size, order, one
            )
        x = b("Transpose", b("Reshape", rows, step.row_shape(count, size)), perm=[0, 2, 1, 3])
        return Heads(b, x, count, size, order, one)

    def rotated(x: Heads, last_only: bool = False) -> Heads:
        return replace(x, value=rope.rotate(x.value, group, x.count, last_only)) if rotate else x

    def parted(x: Heads, *counts: int) -> list[Heads]:
        parts = b.several("Split", len(counts), x.value, list(counts), axis=1)
        return [replace(x, value=v, count=n) for v, n in zip(parts, counts, strict=True)]

    counts = group.heads, group.kv_heads, group.kv_heads
    if given.packed:
        if not rotate:
            return [cut(given.query, sum(counts), "token")]
        # Parting heads on a device takes several copies from the host, and parting columns none.
        if orders == ("head", "head") and not step.readback_waits:
            both, values = parted(cut(given.query, sum(counts), "head"), sum(counts[:2]), counts[2])
            return [*parted(rotated(both), *counts[:2]), values]
        rows = given.query
        if given.normed and step.single and rope.rotates_packed(group):
            turned = rope.rotate_packed(of_one(rows, sum(counts), size), group)
            rows, rotate = of_one(stated(turned, sum(counts), size), sum(counts) * size), False
        query, key, value = b.several("Split", 3, rows, [n * size for n in counts], axis=1)
        for part, count in zip((query, key, value), counts, strict=True):
            stated(part, count * size)
        given = replace(given, query=query, key=key, value=value)
    with b.scope("query"):
        last = given.last_only and not step.single
        queries = rotated(cut(given.query, group.heads, orders[0], single or last), last)
    if not (given.key and given.value):
        return [queries]
    with b.scope("key"):
        keys = rotated(cut(given.key, group.kv_heads, orders[1]))
    with b.scope("value"):
        return [queries, keys, cut(given.value, group.kv_heads, orders[1])]
