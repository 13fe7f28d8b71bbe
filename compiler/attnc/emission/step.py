"""One call of the decoder: its inputs, where each row stands, and what it refuses.

Every count is an int64 tensor of rank 1: one element, or one for each row. With a separate
device, a count that comes from a shape lives on the host, and reaches arithmetic with data only
through `on_device`. A copy between the two would rule out graph capture.
"""

from __future__ import annotations

import functools

from attnc.emission.graph import Builder, Value
from attnc.emission.guard import release_guard
from attnc.emission.sharing import Shared, counting, once, require_zero
from attnc.ir import masks
from attnc.lowering.plan import Plan


class Step(Shared):
    """`size` is the step's length, on the host. Each row has `real` tokens, from `start` on."""

    def __init__(self, b: Builder, plan: Plan) -> None:
        super().__init__(b, "/step")
        self.plan = plan
        self.separate_device = plan.backend.separate_device
        self.mask: Value | None = None
        self._given_positions: Value | None = None
        self.ids = b.input("input_ids", "i64", ("batch", "sequence"))
        with b.scope(self.path):
            self.size = b("Shape", self.ids, start=1)
            self.columns = counting(b, 0, self.size)
            start, self.real, checks = self._explicit() if plan.io == "explicit" else self._masked()
            checks += [release_guard(b, plan, self._check_capacity(start))]
            checks += self._check_blocks(start)
            self.start = functools.reduce(lambda x, y: b("Add", x, y), checks, start)

    @once
    def on_device(self, count: Value) -> Value:
        # Range reads its inputs on the host and writes its output on the device.
        return counting(self.b, count, self.b("Add", count, 1)) if self.separate_device else count

    @once
    def per_row(self, value: Value) -> Value:
        """[rows] as [rows, 1]."""
        return self.b("Unsqueeze", value, [1])

    @once
    def end(self) -> Value:
        """Each row's length with this step's padding."""
        return self.b("Add", self.start, self.on_device(self.size))

    @once
    def last_column(self) -> Value:
        """The column of each row's last real token. A row with none uses its first pad."""
        return self.b("Max", self.b("Sub", self.real, 1), 0)

    @once
    def last_position(self) -> Value:
        return self.b("Add", self.start, self.last_column())

    @once
    def length(self) -> Value:
        return self.b("Add", self.last_position(), 1)

    @once
    def is_single(self) -> Value:
        return self.b("Less", self.on_device(self.size), 2)

    @once
    def positions(self) -> Value:
        """[rows, size]: where each query stands in its row."""
        b = self.b
        positions = b("Add", self.per_row(self.start), self.columns)
        if self.plan.fixed_buffers:
            return positions
        # A growing cache hides its pads, so a pad query stands in for the last real one.
        last = b("Sub", b("Add", self.start, self.real), 1)
        return b("Min", positions, b("Unsqueeze", last, [1]))

    @once
    def position_ids(self, last_only: bool) -> Value:
        """The positions that RoPE and position tables use."""
        given = self._given_positions
        if given and last_only:
            return self.b("GatherElements", given, self.per_row(self.last_column()), axis=1)
        return given or (self.per_row(self.last_position()) if last_only else self.positions())

    @once
    def last_rows(self) -> Value:
        """The index of each row's last real token among all the step's tokens."""
        b = self.b
        rows = counting(b, 0, b("Shape", self.ids, end=1))
        return b("Add", b("Mul", rows, self.on_device(self.size)), self.last_column())

    @once
    def head_shape(self, heads: int, head_dim: int) -> Value:
        return self.b("Concat", self.b("Shape", self.ids), [heads, head_dim], axis=0)

    @once
    def is_real(self) -> Value:
        return self.b("Less", self.columns, self.per_row(self.real))

    @once
    def in_run(self, runs: masks.Runs) -> Value:
        """[rows, size] of 0 or 1."""
        b = self.b
        matches = [b("Equal", self.ids, token) for token in runs.tokens]
        anywhere = functools.reduce(lambda x, y: b("Or", x, y), matches)
        return b.cast(b("And", anywhere, self.is_real()), "i64")

    def _explicit(self) -> tuple[Value, Value, list[Value]]:
        b = self.b
        start = b.input("write_indices", "i64", ("batch",))
        self.real = b("Sub", b.input("nonpad_kv_seqlen", "i64", ("batch",)), start)
        self._given_positions = b.input("position_ids", "i64", ("batch", "sequence"))
        excess = b("Sub", self.real, self.on_device(self.size))
        # A count from before the write would leave every row idle, and its logits meaningless.
        idle = b("Sub", 1, b("ReduceMax", self.real))
        violation = b("Max", excess, b("Neg", self.real), b("Neg", start), idle, 0)
        message = "nonpad_kv_seqlen must be write_indices plus the real tokens of this step"
        return start, self.real, [require_zero(b, violation, message)]

    def _masked(self) -> tuple[Value, Value, list[Value]]:
        b = self.b
        mask = self.mask = b.input("attention_mask", "i64", ("batch", "total"))
        total = b("Shape", mask, start=1)
        if self.plan.fixed_buffers:
            # Under graph capture the mask has a tail of zeros, so its shape says nothing.
            numbered = b("Mul", b("ReduceMax", mask, [0], keepdims=0), self._from_one(total))
            first = b("Max", b("Sub", b("ReduceMax", numbered), self.on_device(self.size)), 0)
            own = b("Gather", mask, b("Add", first, self.columns), axis=1)
        else:
            own = b("Slice", mask, b("Sub", total, self.size), total, [1])
        self.real = b("ReduceSum", own, [1], keepdims=0)
        start = b("Sub", b("ReduceSum", mask, [1], keepdims=0), self.real)
        misplaced = b("Abs", b("Sub", own, b.cast(self.is_real(), "i64")))
        leading = b("Abs", b("Sub", 1, b("Gather", mask, 0, axis=1)))
        # A row with no token is what a mask looks like if earlier gaps were closed up.
        idle = b("Sub", 1, self.real)
        violation = b("Max", b("ReduceSum", misplaced, [1], keepdims=0), leading, idle)
        message = "attention_mask must be padded on the right, with a token of each row in the step"
        return start, self.real, [require_zero(b, violation, message)]

    def _from_one(self, count: Value) -> Value:
        return counting(self.b, 1, self.b("Add", count, 1))

    def _check_capacity(self, start: Value) -> Value:
        b, capacity = self.b, self.plan.capacity
        written = self.on_device(self.size) if self.plan.fixed_buffers else self.real
        excess = b("Max", b("Sub", b("Add", start, written), capacity), 0)
        return require_zero(b, excess, f"the length is beyond the capacity of {capacity} tokens")

    def _check_blocks(self, start: Value) -> list[Value]:
        b, checks = self.b, []
        for blocks in self.plan.model.blocks:
            if isinstance(blocks, masks.Runs):
                last = self.per_row(self.last_column())
                inside = b("Squeeze", b("GatherElements", self.in_run(blocks), last, axis=1), [1])
                violation = b("Mul", inside, self.last_column())
                message = "a step of several tokens must not end inside an image or other block"
            else:
                missing = b("Max", b("Sub", blocks.length, start), 0)
                violation = b("Min", start, missing, self.real)
                message = f"the prefix block of {blocks.length} tokens must arrive in one step"
            checks.append(require_zero(b, violation, message))
        return checks
