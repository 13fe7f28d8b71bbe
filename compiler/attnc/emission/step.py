"""One call of the decoder: its inputs, where each row stands, and what it refuses.

Every count is an int64 tensor of rank 1: one element, or one for each row. Where reading a value
back waits, a count that comes from a shape lives on the host, and reaches arithmetic with data only
through `on_device`. A copy between the two would rule out graph capture.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any, TypeVar

from attnc.emission import mistakes
from attnc.emission.graph import Builder, Graph, Value
from attnc.emission.guard import release_guard
from attnc.emission.sharing import Shared, counting, first_case, once, require_zero
from attnc.ir import masks
from attnc.ir.attention import AXES
from attnc.lowering.attention.schedule import SINGLE, When
from attnc.lowering.plan import Plan
from attnc.lowering.rules import Phase

_T = TypeVar("_T")


class Step(Shared):
    """`size` is the step's length, on the host. Each row has `real` tokens, from `start` on.

    It is built for the steps of one `phase`, or for all.
    """

    size: Value
    start: Value
    real: Value

    def __init__(self, b: Builder, plan: Plan, phase: Phase | None = None) -> None:
        super().__init__(b, "/step")
        self.plan = plan
        self.phase = phase
        self.readback_waits = plan.backend.readback_waits
        self.ids = b.input("input_ids", "i64", ("batch", "sequence"))
        self.mask: Value | None = None
        self._explicit_inputs: list[Value] = []
        axes = (len(AXES),) if plan.model.spatial else ()
        if plan.io == "explicit":
            self._explicit_inputs = [
                b.input("write_indices", "i64", ("batch",)),
                b.input("nonpad_kv_seqlen", "i64", ("batch",)),
                b.input("position_ids", "i64", (*axes, "batch", "sequence")),
            ]
        else:
            self.mask = b.input("attention_mask", "i64", ("batch", "total"))
        self._axes = b.input("position_ids", "i64", (*axes, "batch", "sequence")) if axes else None
        self._length: Value | None = None
        self._scattered: Value | None = None  # the step's mask, if its pads may stand anywhere
        self._last_rows: Value | None = None
        self._branches: dict[Graph, Step] = {self.graph: self}
        with b.scope(self.path):
            self._measure()
            if self.graph is b.graph:
                # Everything depends on the size, so the guard fails before any other check can.
                self.size = release_guard(b, plan, self.size)
            if not plan.step.lean or phase == "prefill":
                self._locate()
            elif self.single:
                self.start, self.real, self._length = self._one_token()
            else:
                self._locate_by_phase()

    @property
    def single(self) -> bool:
        """Whether each row is known to have one token."""
        return self.phase == "decode"

    def here(self, phase: Phase | None = None) -> Step:
        """The same step, for the branch that is being built: what it derives is computed there.

        Inside a branch, only a shape that is read there stays on the host.
        """
        if self.b.current not in self._branches:
            step = self._branches[self.b.current] = copy.copy(self)
            step.graph, step.built, step.phase = self.b.current, {}, phase or self.phase
            step._measure()
        return self._branches[self.b.current]

    @once
    def shared(self, kind: Callable[..., _T], *arguments: Any) -> _T:
        """The one `kind(step, *arguments)` of this step."""
        return kind(self, *arguments)

    def require_zero(self, violation: Value, message: str, *, waits: bool = False) -> Value:
        """Zeros, or an error. A device raises none, but several tokens may wait for it and ask."""
        if self.plan.backend.checks_indices or not (waits or self.phase == "prefill"):
            return require_zero(self.b, violation, message)
        b = self.b
        axis = b.cast(b("Min", b("ReduceMax", violation), 1), "i32")
        with b.scope("/check"):
            bounds = b.const([0], "i32"), b.const([1], "i32")
            return b("Slice", [0], *bounds, axis, name=message.replace(" ", "_"))

    @once
    def holds(self, when: When) -> Value:
        """A test of the step's own size."""
        b = self.b
        if when.single:
            return b("Less", self.size, 2)
        if when.queries_above:
            return b("Less", when.queries_above, self.size)
        assert when.tokens_above
        return b("Less", when.tokens_above, b("Mul", self.batch(), self.size))

    def require_mask(self, pairs: Value, rows: int) -> Value:
        """Zero on the host, or an error if a mask over that many pairs would be too large."""
        most = self.plan.step_limits.mask_elements // rows
        return self._require_at_most(pairs, most, "the mask of this step is too large")

    @once
    def batch(self) -> Value:
        return self.b("Shape", self.ids, end=1)

    @once
    def several(self) -> Value:
        """1 in a step of several tokens and else 0, on the host."""
        return self.b("Min", self.b("Sub", self.size, 1), 1)

    @once
    def most_keys(self) -> Value | None:
        """A bound on each row's `end`, on the host, if the inputs' shapes give one."""
        return self.b("Shape", self.mask, start=1) if self.mask else None

    @once
    def furthest_end(self) -> Value | None:
        """The closest bound on each row's `end` that the host can have without waiting."""
        return self.most_keys() if self.readback_waits else self.b("ReduceMax", self.end())

    def aligned(self, keys: Value) -> Value:
        b, multiple = self.b, self.plan.backend.key_alignment
        return b("Mul", b("Div", b("Add", keys, multiple - 1), multiple), multiple)

    def end_within(self, keys: Value) -> Value:
        return self.b("Min", self.end(), self.on_device(keys))

    @once
    def on_device(self, count: Value) -> Value:
        # Range reads its inputs on the host and writes its output on the device.
        return counting(self.b, count, self.b("Add", count, 1)) if self.readback_waits else count

    @once
    def per_row(self, value: Value) -> Value:
        """[rows] as [rows, 1]."""
        return self.b("Unsqueeze", value, [1])

    @once
    def end(self) -> Value:
        """Each row's length with this step's padding."""
        if self.single and self._length:
            return self._length
        return self.b("Add", self.start, self.on_device(self.size))

    @once
    def last_column(self) -> Value:
        """The column of each row's last real token. A row with none uses its first pad."""
        if self._scattered:
            return self.b(
                "ReduceMax", self.b("Mul", self._scattered, self.columns), [1], keepdims=0
            )
        return self.b("Max", self.b("Sub", self.real, 1), 0)

    @once
    def last_position(self) -> Value:
        if self.single and self.plan.fixed_buffers:
            return self.start
        if self._length:
            return self.b("Sub", self._length, 1)
        within = self.b("Sub", self.real, 1) if self._scattered else self.last_column()
        return self.b("Add", self.start, within)

    @once
    def length(self) -> Value:
        return self._length or self.b("Add", self.last_position(), 1)

    @once
    def is_single_on_device(self) -> Value:
        return self.b("Less", self.on_device(self.size), 2)

    @once
    def positions(self) -> Value:
        """[rows, size]: where each query stands in its row."""
        b = self.b
        if self.single:
            return self.per_row(self.last_position())
        if self._scattered:  # a pad stands in for the real token before it, or for the first
            within = b("Max", b("Sub", b("CumSum", self._scattered, 1), 1), 0)
            return b("Add", self.per_row(self.start), within)
        positions = b("Add", self.per_row(self.start), self.columns)
        if self.plan.fixed_buffers:
            return positions
        # A growing cache hides its pads, so a pad query stands in for the last real one.
        last = b("Sub", b("Add", self.start, self.real), 1)
        return b("Min", positions, b("Unsqueeze", last, [1]))

    @once
    def position_ids(self, last_only: bool) -> Value:
        """The positions that RoPE and position tables use."""
        given = self._explicit_inputs[2] if self._explicit_inputs and not self._axes else None
        if given and last_only:
            return self.b("GatherElements", given, self.per_row(self.last_column()), axis=1)
        return given or (self.per_row(self.last_position()) if last_only else self.positions())

    @once
    def positions_by_axis(self, last_only: bool) -> Value:
        """[rows, size, axes], as the caller counts them."""
        b = self.b
        if self.single or not last_only:
            return b("Transpose", self._axes, perm=[1, 2, 0])
        flat = b("Reshape", self.positions_by_axis(False), [-1, 1, len(AXES)])
        return b("Gather", flat, self.last_rows())

    @once
    def last_rows(self) -> Value:
        """The index of each row's last real token among all the step's tokens."""
        b = self.b
        if self._last_rows:
            return self._last_rows
        rows = counting(b, 0, self.batch())
        return b("Add", b("Mul", rows, self.on_device(self.size)), self.last_column())

    @once
    def row_shape(self, *sizes: int) -> Value | list[int]:
        """[rows, size, *sizes], for a Reshape."""
        if self.single:
            return [-1, 1, *sizes]
        return self.b("Concat", self.b("Shape", self.ids), list(sizes), axis=0)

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

    def _measure(self) -> None:
        self.size = self.b("Shape", self.ids, start=1)
        self.columns = counting(self.b, 0, self.size)

    def _locate(self) -> None:
        """Find `start` and `real`. `start` depends on every check, so that none is left out."""
        b = self.b
        start, self.real, checks = self._masked() if self.mask else self._explicit()
        if self._axes and self.mask and self.plan.fixed_buffers:
            start = self._start_in_a_batch(start)
        elif self._axes and self.mask:
            message = "a growing cache cannot go on when a batch's mask and positions disagree"
            gap = b("Abs", b("Sub", start, self._start_in_a_batch(start)))
            checks.append(self.require_zero(gap, message))
        checks += [self._check_capacity(start), *self._check_blocks(start), self._check_ids()]
        checks += self._check_placeholders()
        checks += self._check_prompt(start)
        checks = [*(checks if self.plan.step.checks else ()), *self._check_size()]
        self.start = functools.reduce(lambda x, y: b("Add", x, y), checks, start)

    def _one_token(self) -> tuple[Value, Value, Value]:
        """The start, the real tokens and the length, in three launches and with no checks."""
        b = self.b
        length = b("ReduceSum", self.mask, [1], keepdims=0)
        start = b("Sub", length, 1)
        if self._axes and self.plan.fixed_buffers:
            start = self._start_in_a_batch(start)
            length = b("Add", start, 1)
        return start, b("Sub", length, start), length

    def _start_in_a_batch(self, by_mask: Value) -> Value:
        """With three axes, genai forgets a batch's padding after the first step, but not its
        positions. A batch has no images, so those are its slots.
        """
        b, batch = self.b, self.batch()
        firsts = self._axes if self.single else b("Slice", self._axes, [0], [1], [2])
        both = b("Concat", by_mask, b("Reshape", firsts, [-1]), axis=0)
        first = b("Mul", batch, b("Min", b("Sub", batch, 1), 1))
        return b("Slice", both, first, b("Add", first, batch))

    def _locate_by_phase(self) -> None:
        b = self.b

        def one_token() -> list[Value]:
            step = self.here("decode")
            return [*step._one_token(), counting(b, 0, step.batch())]

        def several() -> list[Value]:
            step = self.here("prefill")
            step._locate()
            return [step.start, step.real, step.length(), step.last_rows()]

        cases = (self.holds(SINGLE), "decode", one_token), (None, "prefill", several)
        self.start, self.real, self._length, self._last_rows = first_case(b, cases)

    def _explicit(self) -> tuple[Value, Value, list[Value]]:
        b, (start, length, _) = self.b, self._explicit_inputs
        self.real = b("Sub", length, start)
        excess = b("Sub", self.real, self.on_device(self.size))
        # A count from before the write would leave every row empty, and its logits meaningless.
        empty = b("Sub", 1, b("ReduceMax", self.real))
        violation = b("Max", excess, b("Neg", self.real), b("Neg", start), empty, 0)
        message = "nonpad_kv_seqlen must be write_indices plus the real tokens of this step"
        return start, self.real, [self.require_zero(violation, message)]

    def _masked(self) -> tuple[Value, Value, list[Value]]:
        b = self.b
        mask = self.mask
        total = b("Shape", mask, start=1)
        if self.plan.fixed_buffers:
            # Under graph capture the mask has a tail of zeros, so its shape says nothing.
            numbered = b("Mul", b("ReduceMax", mask, [0], keepdims=0), self._from_one(total))
            first = b("Max", b("Sub", b("ReduceMax", numbered), self.on_device(self.size)), 0)
            own = b("Gather", mask, b("Add", first, self.columns), axis=1)
            if self.plan.step.fills_rows:
                own = b("Max", own, b.cast(self.is_single_on_device(), "i64"))
        else:
            own = b("Slice", mask, b("Sub", total, self.size), total, [1])
        self.real = b("ReduceSum", own, [1], keepdims=0)
        start = b("Sub", b("ReduceSum", mask, [1], keepdims=0), self.real)
        if self.plan.step.left_padding:
            self._scattered = own
            message = "attention_mask must have a token of each row in the step"
            return (
                start,
                self.real,
                [self.require_zero(b("Max", b("Sub", 1, self.real), 0), message)],
            )
        misplaced = b("Abs", b("Sub", own, b.cast(self.is_real(), "i64")))
        leading = b("Abs", b("Sub", 1, b("Gather", mask, 0, axis=1)))
        # A row with no token is what a mask looks like if earlier gaps were closed up.
        empty = b("Sub", 1, self.real)
        violation = b("Max", b("ReduceSum", misplaced, [1], keepdims=0), leading, empty)
        message = "attention_mask must be padded on the right, with a token of each row in the step"
        return start, self.real, [self.require_zero(violation, message)]

    def _from_one(self, count: Value) -> Value:
        return counting(self.b, 1, self.b("Add", count, 1))

    def _check_capacity(self, start: Value) -> Value:
        b, capacity = self.b, self.plan.capacity
        written = self.on_device(self.size) if self.plan.fixed_buffers else self.real
        excess = b("Max", b("Sub", b("Add", start, written), capacity), 0)
        return self.require_zero(excess, f"the length is beyond the capacity of {capacity} tokens")

    def _check_placeholders(self) -> list[Value]:
        """One alone passes, since sampling can produce it."""
        if self.single or not (refused := self.plan.model.refused):
            return []
        b, found = self.b, self.in_run(masks.Runs(refused))
        violation = b("Mul", b("ReduceSum", found, [1], keepdims=0), self.last_column())
        message = "the prompt has a placeholder for a medium that this model does not take"
        return [self.require_zero(violation, message)]

    def _check_ids(self) -> Value:
        # Gather would count a negative id from the table's end.
        below = self.b("Max", self.b("Neg", self.b("ReduceMin", self.ids, [1], keepdims=0)), 0)
        return self.require_zero(below, "a token id is negative")

    def _check_prompt(self, start: Value) -> list[Value]:
        """What would show in the first step, which a step of one token is spared."""
        b, plan, mask = self.b, self.plan, self.mask
        if not mask or not plan.length.on or plan.step.left_padding or self.single:
            return []

        def check() -> list[Value]:
            found = mistakes.foreign_padding(b, plan, self.ids, mask, start)
            step = self.here()
            batched = b("Mul", b("Sub", step.batch(), 1), step.several())
            for zero in mistakes.beams_check(b, plan):
                batched = b("Add", batched, zero)
            return [self.require_zero(b("Min", found, step.on_device(batched)), mistakes.PADDED)]

        if self.phase or not plan.length.branches:
            return check()
        cases = (
            (self.holds(SINGLE), "decode", lambda: [b("Identity", [0])]),
            (None, "prefill", check),
        )
        return [*first_case(b, cases)]

    def _check_size(self) -> list[Value]:
        """What the inputs' shapes show."""
        if self.single and self.plan.step.lean:
            return []
        b, limits = self.b, self.plan.step_limits
        batch, keys = b("Mul", self.batch(), self.several()), self.most_keys()
        keys = keys or b.const([self.plan.capacity])
        tokens = b("Mul", batch, self.size)
        counts = (
            (tokens, limits.tokens, "batch x step"),
            (b("Mul", batch, keys), limits.keys, "batch x length"),
            (b("Mul", tokens, keys), limits.pairs, "batch x step x length"),
        )
        checks = [
            self._require_at_most(count, most, f"{name} is beyond {most}")
            for count, most, name in counts
            if most
        ]
        checks += mistakes.shape_checks(b, self.plan, self.size, self.mask)
        return (
            [self.on_device(functools.reduce(lambda x, y: b("Add", x, y), checks))]
            if checks
            else []
        )

    def _require_at_most(self, count: Value, most: int, what: str) -> Value:
        """The count comes from shapes, so this is checked on the host whatever the provider."""
        # Before ORT 1.32, Max misorders int64 values that differ by 2**31.
        excess = self.b("Div", count, most + 1)
        return require_zero(self.b, excess, f"{what}, so send fewer tokens or rows in a step")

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
            checks.append(self.require_zero(violation, message))
        return checks
