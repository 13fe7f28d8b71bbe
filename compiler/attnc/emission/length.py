"""Reads, checks and writes the length that the graph keeps for itself.

A record of zeros says nothing, so a caller that keeps its own count may feed those.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from attnc.emission import mistakes
from attnc.emission.graph import Value
from attnc.emission.sharing import counting, first_case
from attnc.emission.step import Step
from attnc.ir.state import State
from attnc.lowering.attention.schedule import SINGLE
from attnc.lowering.length import Field, Record

_RING = (
    "a window has dropped keys that this rewind needs, so make a new generator, or compile with "
    "--need rewind"
)
_RECURRENT = "a recurrent state cannot be rewound, so make a new generator"
_IMAGE = "genai still counts the positions of an image that was rewound, so make a new generator"


def keep_length(step: Step) -> None:
    """Declares the output of each of the graph's own states."""
    b, kept = step.b, step.plan.length
    with b.scope("/length"):
        for state in kept.states:
            past = mistakes.own_input(b, state)
            if kept.record and state == kept.record.state:
                present = _Recorder(step, kept.record).written(past)
            elif state.update == "append":
                present = b("Concat", past, _row_numbers(step, state, past), axis=2)
            else:
                present = b("Identity", past)
            assert state.dtype
            b.output(present, state.output, state.dtype, mistakes.own_shape(state, "kept_after"))


def _row_numbers(step: Step, state: State, past: Value) -> Value:
    """A slot for each token, which holds its row's number. Only beams move it to another row."""
    b = step.b
    assert state.dtype
    rows = b("Add", b("Mod", counting(b, 0, step.batch()), 127), 1)
    if state == step.plan.length.for_beams:
        first = b.cast(b("Slice", past, [0, 0, 0], [1, 1, 1], [1, 2, 3]), "i64")
        held = b("ReduceSum", first, [1, 2, 3], keepdims=0)
        moved = b("Min", held, b("Abs", b("Sub", held, rows)))
        rows = b("Add", rows, step.require_zero(moved, mistakes.NO_BEAMS, waits=True))
    shape = b("Concat", step.batch(), [state.shape[0]], step.size, [state.shape[2]], axis=0)
    return b("Expand", b("Reshape", b.cast(rows, state.dtype), [-1, 1, 1, 1]), shape)


class _Recorder:
    def __init__(self, step: Step, record: Record) -> None:
        self._step, self._b, self._record = step, step.b, record
        self._powers = [record.base**place for place in range(record.digits)]

    def written(self, past: Value) -> Value:
        step = self._step
        if not step.plan.length.defers or step.phase == "prefill":
            places, digits = self._checked(step, past)
        elif step.single:
            places, digits = self._noted()
        else:
            cases = (
                (step.holds(SINGLE), "decode", self._noted),
                (None, "prefill", lambda: self._checked(step.here("prefill"), past)),
            )
            places, digits = first_case(self._b, cases)
        # Here, since a Reshape into the result of a branch is a copy.
        shape = [0, *self._sizes(-1)]
        places, digits = (self._b("Reshape", rows, shape) for rows in (places, digits))
        return self._b("ScatterElements", past, places, digits, axis=self._record.axis)

    def _noted(self) -> Sequence[Value]:
        """Two lookups, so that with the write a token takes three launches."""
        b, step, record = self._b, self._step, self._record

        def places() -> Value:
            stops = self._is_stop(counting(b, 0, b.const([step.plan.model.vocab])))
            first = b("Mul", b("Unsqueeze", stops, [1]), record.width - record.digits)
            return b.cast(b("Add", first, [*range(record.digits)]), "i32")

        def digits() -> Value:
            return self._digits(counting(b, 0, b.const([step.plan.capacity + 1])))

        def looked_up(table: Callable[[], Value], keys: Value) -> Value:
            name = f"/length/{table.__name__}"
            return b("Gather", b.folded(name, name, table), keys)

        return looked_up(places, b("Reshape", step.ids, [-1])), looked_up(digits, step.length())

    def _checked(self, step: Step, past: Value) -> Sequence[Value]:
        b, record = self._b, self._record
        old = self._fields(past)
        held = b("Max", old["length"], old["stopped"]) if "stopped" in old else old["length"]
        furthest = b("Max", old["furthest"], held) if "furthest" in old else held

        def checks() -> list[Value]:
            zero: Value | None = None  # each waits for the last, so that the first cause is named
            for violation, message in self._violations(step, old, held, furthest):
                zero = step.require_zero(b("Add", violation, zero) if zero else violation, message)
            return [zero or b.const([0])]

        # Nearly every step begins where the last one ended, and runs none of the checks' nodes.
        moved = b("Abs", b("Sub", held, step.start))
        if "stopped" in old:
            moved = b("Add", moved, b.cast(b("Equal", old["stopped"], old["length"]), "i64"))
        doubted = b.cast(b("ReduceMax", b("Mul", moved, held)), "bool")
        cases = (doubted, "moved", checks), (None, "follows", lambda: [b("Identity", [0])])
        (zero,) = first_case(b, cases) if step.plan.length.branches else checks()
        length = b("Add", b("Add", step.start, step.real), zero)
        reached = b("Mul", furthest, b("Min", step.start, 1))
        new = {
            "length": length,
            "furthest": b("Max", reached, length),
            "stopped": b("Mul", length, 0),
        }
        if "imaged" in old:
            # From 0 on, every position is moved alike, which RoPE does not see.
            earlier = b("Mul", old["imaged"], b("Min", step.start, 1))
            new["imaged"] = b("Max", earlier, self._image_end(step))
        columns = [self._digits(new[field]) for field in record.fields]
        digits = b("Concat", *columns, axis=1) if len(columns) > 1 else columns[0]
        places = b.const([*range(record.width)], "i32")
        return b("Expand", places, b("Shape", digits)), digits

    def _image_end(self, step: Step) -> Value:
        """The slot after the step's last token whose axes differ, or else 0."""
        b, axes = self._b, step.positions_by_axis(False)
        most, least = (b(op, axes, [2], keepdims=0) for op in ("ReduceMax", "ReduceMin"))
        ends = b("Add", step.per_row(step.start), b("Add", step.columns, 1))
        return b("ReduceMax", b("Mul", b("Min", b("Sub", most, least), 1), ends), [1], keepdims=0)

    def _violations(
        self, step: Step, old: dict[Field, Value], held: Value, furthest: Value
    ) -> Iterator[tuple[Value, str]]:
        b, start = self._b, step.start
        known = b("Min", held, 1)
        if self._record.state.update != "replace":  # a cache may start again from nothing
            known = b("Min", known, start)
        back = b("Mul", b("Sub", held, start), known)
        yield b("Max", b("Neg", back), 0), mistakes.SKIPPED
        if "stopped" in old:
            repeated = b.cast(b("Equal", old["stopped"], old["length"]), "i64")
            yield b("Mul", repeated, known), mistakes.AFTER_THE_STOP
        else:
            first = b("Gather", step.ids, b.const(0), axis=1)
            alone = b("Equal", b("Mul", b("Sub", held, start), step.size), 1)
            yield b("Mul", b.cast(alone, "i64"), self._is_stop(first)), mistakes.AFTER_THE_STOP
        if "imaged" in old:
            yield b("Max", b("Mul", b("Sub", old["imaged"], start), known), 0), _IMAGE
        if self._record.state.update == "replace":
            yield b("Max", back, 0), _RECURRENT
        elif rings := [state for state in step.plan.states if state.update == "ring"]:
            slots = rings[0].shape[1]
            reach = max(s.reach if s.rewindable and s.reach else slots + 1 for s in rings)
            oldest = b("Max", b("Sub", start, reach - 1), 0)
            dropped = b("Sub", b("Sub", furthest, slots), oldest)
            # genai rewinds no batch, and its Engine runs a row that has ended again and again.
            alone = b("Sub", 2, step.on_device(step.batch()))
            yield b("Max", b("Min", dropped, back, alone), 0), _RING

    def _fields(self, past: Value) -> dict[Field, Value]:
        b, record = self._b, self._record
        sizes = self._sizes(record.width)
        corner = b("Slice", past, [0] * len(sizes), sizes, [*range(1, len(sizes) + 1)])
        numbers = b.cast(corner, "i64")
        if record.digits > 1:
            weighted = b("Mul", b("Reshape", numbers, [-1, record.digits]), self._powers)
            numbers = b("ReduceSum", weighted, [1], keepdims=0)
        if len(record.fields) == 1:
            return {"length": b("Reshape", numbers, [-1])}
        rows = b("Reshape", numbers, [-1, len(record.fields)])
        return {f: b("Gather", rows, b.const(n), axis=1) for n, f in enumerate(record.fields)}

    def _digits(self, numbers: Value) -> Value:
        b, record = self._b, self._record
        digits = b("Reshape", numbers, [-1, 1])
        if record.digits > 1:
            digits = b("Mod", b("Div", digits, self._powers), record.base)
        assert record.state.dtype
        return b.cast(digits, record.state.dtype)

    def _is_stop(self, ids: Value) -> Value:
        b = self._b
        matches = b("Equal", b("Reshape", ids, [-1, 1]), [*self._step.plan.stop_tokens] or [-1])
        return b("ReduceMax", b.cast(matches, "i64"), [1], keepdims=0)

    def _sizes(self, width: int) -> list[int]:
        axes = range(1, len(self._record.state.shape) + 1)
        return [width if axis == self._record.axis else 1 for axis in axes]
