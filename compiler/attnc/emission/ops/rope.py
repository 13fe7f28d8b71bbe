"""Rotary position embedding. The tables are computed once for a step, with angles in f32."""

from __future__ import annotations

from attnc.emission.graph import Builder, Element, Value
from attnc.emission.sharing import Shared, once
from attnc.emission.step import Step
from attnc.ir.attention import Group, Rotation


class Rope(Shared):
    def __init__(self, step: Step) -> None:
        super().__init__(step.b, "/rope")
        self._step = step

    def rotate(self, x: Value, group: Group, heads: int, last_only: bool = False) -> Value:
        """`x` is [rows, heads, size, head_dim], or [rows, size, heads * head_dim]."""
        if not (rope := group.rope):
            return x
        return rotated(self.b, x, self._tables(rope, last_only), rope, heads, group.head_dim)

    def rotates_packed(self, group: Group) -> bool:
        """Whether an angle of zero leaves a head as it is, and a token has one position."""
        rope = group.rope
        return bool(rope and rope.scale == 1 and not (rope.axes and self._step.plan.model.spatial))

    def rotate_packed(self, x: Value, group: Group) -> Value:
        """`x` is a token's Q, K and V as [rows, heads, head_dim], whose heads pass for tokens."""
        assert group.rope
        return rotated(self.b, x, self._packed_tables(group), group.rope, 1, group.head_dim)

    @once
    def _packed_tables(self, group: Group) -> tuple[Value, Value]:
        b, step, rope = self.b, self._step, group.rope
        assert rope
        turning = [[1.0]] * (group.heads + group.kv_heads) + [[0.0]] * group.kv_heads
        frequencies = b("Mul", b.const(turning, "f32"), b.const(list(rope.frequencies), "f32"))
        positions = b("Unsqueeze", b.cast(step.position_ids(False), "f32"), [-1])
        return _of_angles(b, rope, b("Mul", positions, frequencies), step.plan.target.dtype)

    @once
    def _tables(self, rope: Rotation, last_only: bool) -> tuple[Value, Value]:
        step = self._step
        if rope.axes and step.plan.model.spatial:
            positions = step.positions_by_axis(last_only)
            return tables_by_axis(self.b, rope, positions, step.plan.target.dtype)
        return self._at(rope, self._step.position_ids(last_only))

    def _at(self, rope: Rotation, positions: Value) -> tuple[Value, Value]:
        return tables(self.b, rope, positions, self._step.plan.target.dtype)


def tables(b: Builder, rope: Rotation, positions: Value, element: Element) -> tuple[Value, Value]:
    """The cosines and the sines, with one more axis than `positions`."""
    return _tables(b, rope, b("Unsqueeze", b.cast(positions, "f32"), [-1]), element)


def tables_by_axis(
    b: Builder, rope: Rotation, positions: Value, element: Element
) -> tuple[Value, Value]:
    """The same from positions whose last axis has t, y and x."""
    followed = b("Gather", b.cast(positions, "f32"), [*rope.axes] or [0], axis=-1)
    return _tables(b, rope, followed, element)


def _tables(b: Builder, rope: Rotation, positions: Value, element: Element) -> tuple[Value, Value]:
    angles = b("Mul", positions, b.const(list(rope.frequencies), "f32"))
    return _of_angles(b, rope, angles, element)


def _of_angles(b: Builder, rope: Rotation, angles: Value, element: Element) -> tuple[Value, Value]:
    def table(op: str) -> Value:
        value = b(op, angles)
        if rope.scale != 1:
            value = b("Mul", value, b.const(rope.scale, "f32"))
        return value if element == "f32" else b.cast(value, element)

    return table("Cos"), table("Sin")


def rotated(
    b: Builder, x: Value, angles: tuple[Value, Value], rope: Rotation, heads: int, head_dim: int
) -> Value:
    turned = 2 * len(rope.frequencies)
    return b(
        "RotaryEmbedding",
        x,
        *angles,
        None,
        # Before a GroupQueryAttention, an optimiser of ORT 1.28 aborts without a fourth input.
        least_inputs=4,
        num_heads=heads,
        interleaved=1 if rope.interleaved else None,
        rotary_embedding_dim=turned if turned < head_dim else None,
    )
