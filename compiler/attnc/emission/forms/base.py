"""The interface of a cache form: it owns a group's cache inputs, outputs, writes and reads."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

from attnc.emission import names
from attnc.emission.blocks import BlockIds
from attnc.emission.buffers import Buffer, Cache, LinearBuffer, RingBuffer
from attnc.emission.graph import Shape, Value
from attnc.emission.int8_cache import rounded
from attnc.emission.kernel import Attended, KernelEmitter
from attnc.emission.ops.rope import Rope
from attnc.emission.sharing import Shared
from attnc.emission.sinks import Sinks
from attnc.emission.step import Step
from attnc.emission.tiles import Tiles
from attnc.ir.attention import Layer
from attnc.lowering.schedule import GroupPlan, Kernel

Pair = tuple[Value, ...]  # keys and values, a latent that is both, or nothing


@dataclass(frozen=True)
class Written:
    """A layer's fixed buffers. A step of several tokens reads a ring's `tables` in their place."""

    buffers: Pair
    tables: Pair = ()


@dataclass(frozen=True)
class Projections:
    """A layer's Q, K and V before rotation, each with a row for each token.

    A layer that borrows has no K and V. With `last_only`, Q has only each sequence's last token.
    With `packed`, `query` holds all three side by side.
    """

    query: Value
    key: Value | None = None
    value: Value | None = None
    last_only: bool = False
    packed: bool = False
    sinks: Value | None = None


class Context:
    """What the forms of one graph share."""

    def __init__(self, step: Step) -> None:
        self.step = step
        self.rope = Rope(step)
        self.blocks = BlockIds(step)
        self.linear = LinearBuffer(step)
        self.ring = RingBuffer(step)
        self.tiles = Tiles(step)


class CacheForm(Shared, ABC):
    def __init__(self, context: Context, planned: GroupPlan) -> None:
        super().__init__(context.step.b, f"/attention.{planned.group.name}")
        self.context = context
        self.step = context.step
        self.dtype = context.step.plan.target.dtype
        self.stored = context.step.plan.target.cache_dtype
        self.planned = planned
        self.group = planned.group
        self.schedule = planned.schedule
        self._sinks: Sinks | None = None

    def __call__(self, layer: Layer, projections: Projections) -> Value:
        """`attend`, with the layer's sinks in every emitter that it makes."""
        self.take_sinks(projections)
        return self.attend(layer, projections)

    def take_sinks(self, projections: Projections) -> None:
        logits = projections.sinks
        self._sinks = Sinks(self.b, self.group, logits) if logits else None

    @abstractmethod
    def attend(self, layer: Layer, projections: Projections) -> Value:
        """Cache this step's keys and values, and give [tokens, heads * head_dim]."""

    def declare_past(self, layer: Layer, length: str) -> tuple[Value, ...]:
        shape, buffers = self._cache_shape(length), self.planned.buffers_of(layer.index)
        return tuple(self.b.input(names.past(*buffer), self.stored, shape) for buffer in buffers)

    def declare_present(self, layer: Layer, present: tuple[Value, ...], length: str) -> None:
        for buffer, value in zip(self.planned.buffers_of(layer.index), present, strict=True):
            self.b.output(value, names.present(*buffer), self.stored, self._cache_shape(length))

    def as_stored(self, new: Pair) -> Pair:
        """A step's keys and values in the cache's type."""
        return tuple(rounded(self.b, x, self.dtype) for x in new) if self.planned.int8 else new

    def write(self, buffer: Buffer, past: Pair, new: Pair) -> Cache:
        """Put a step's keys and values in fixed buffers. A latent has one, for both."""
        return buffer.write(past, self.as_stored(new[: len(past)]), self.group)

    def split_heads(self, given: Projections) -> tuple[Value, tuple[Value, ...]]:
        """Rotated Q, then rotated K and V if any, as [rows, heads, size, head_dim]."""
        group, rope = self.group, self.context.rope
        if given.packed:
            return self._split_packed(given.query)
        with self.b.scope("query"):
            query = self._heads(given.query, group.heads, given.last_only)
            query = rope.rotate(query, group, group.heads, given.last_only)
        if not (given.key and given.value):
            return query, ()
        with self.b.scope("key"):
            key = rope.rotate(self._heads(given.key, group.kv_heads), group, group.kv_heads)
        with self.b.scope("value"):
            return query, (key, self._heads(given.value, group.kv_heads))

    def emitter(self, kernel: Kernel, single: bool = False) -> KernelEmitter:
        return KernelEmitter(self.b, self.planned, self.dtype, kernel, single, self._sinks)

    def finish(self, layer: Layer, attended: Attended) -> Value:
        if attended.scores:
            shape = ("batch", self.group.heads, None, None)
            self.b.output(attended.scores, names.scores(layer.index), "f32", shape)
        return self.as_rows(attended.result)

    def as_rows(self, result: Value) -> Value:
        return self.b("Reshape", result, [-1, self.group.heads * self.group.head_dim])

    def _split_packed(self, packed: Value) -> tuple[Value, tuple[Value, ...]]:
        b, group = self.b, self.group
        rotated = group.heads + group.kv_heads
        heads = self._heads(packed, rotated + group.kv_heads)
        both, value = b.several("Split", 2, heads, [rotated, group.kv_heads], axis=1)
        both = self.context.rope.rotate(both, group, rotated)
        query, key = b.several("Split", 2, both, [group.heads, group.kv_heads], axis=1)
        return query, (key, value)

    def _cache_shape(self, length: str) -> Shape:
        return "batch", self.group.kv_heads, length, self.group.head_dim

    def _heads(self, rows: Value, heads: int, last_only: bool = False) -> Value:
        b, head_dim = self.b, self.group.head_dim
        if last_only:
            return b("Reshape", rows, [-1, heads, 1, head_dim])
        by_token = b("Reshape", rows, self.step.head_shape(heads, head_dim))
        return b("Transpose", by_token, perm=[0, 2, 1, 3])


class FixedForm(CacheForm):
    """A standard form over fixed buffers, in parts that another form can call from a branch."""

    def __init__(self, context: Context, planned: GroupPlan) -> None:
        super().__init__(context, planned)
        self.is_ring = planned.update == "ring"
        self._axis = "ring" if self.is_ring else "capacity"
        self._written: dict[int, Written] = {}

    def open(self, layer: Layer) -> Written:
        """What the layer starts from: its own past, or what its lender wrote."""
        if layer.lender is not None:
            return self._written[layer.lender]
        past = self.declare_past(layer, self._axis)
        if not self._written:
            self.measure(past[0])
        return Written(past)

    def close(self, layer: Layer, written: Written) -> None:
        if layer.lender is None:
            self.declare_present(layer, written.buffers, self._axis)
            self._written[layer.index] = written

    def lends_tables(self, layer: Layer) -> bool:
        return self.is_ring and any(each.lender == layer.index for each in self.planned.layers)

    @abstractmethod
    def measure(self, buffer: Value) -> None:
        """Take the sizes of the group's buffers from the first."""

    @abstractmethod
    def several(self, projections: Projections, before: Written) -> tuple[Value, Written]:
        """A step of several tokens, in a branch: its result, and what it wrote if anything."""
