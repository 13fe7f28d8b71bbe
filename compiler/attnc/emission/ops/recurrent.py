"""Convolutions and recurrences, whose state each step replaces.

A row's pads come after its tokens, so they cannot reach its results, but they must not reach its
state. Every node that writes a state depends on all that read it, so the two may share a buffer.
"""

from __future__ import annotations

from attnc.emission.graph import Value
from attnc.emission.ops.weights import Weights
from attnc.emission.sharing import Shared, counting, once
from attnc.emission.step import Step
from attnc.ir.recurrent import Convolve, Recur
from attnc.ir.state import State
from attnc.lowering.convolutions import FusedConvolve

_TO_THE_END = 2**63 - 1


class Recurrent(Shared):
    """Operands and results have a row for each token."""

    def __init__(self, step: Step, weights: Weights) -> None:
        super().__init__(step.b, "/recurrent")
        self._step = step
        self._weights = weights
        self._unpadded = step.single and step.plan.step.lean
        self._states = {state.name: state for state in step.plan.states}
        # For each layer: its convolutions' state, and the new state of those emitted so far.
        self._convolved: dict[int, tuple[Value, list[tuple[int, Value]]]] = {}

    def emit(self, op: Convolve | Recur, *operands: Value) -> Value:
        return (
            self._recur(op, *operands) if isinstance(op, Recur) else self._convolve(op, *operands)
        )

    def pass_on_unread(self) -> None:
        """Declare the states that the plan has for genai's sake alone."""
        read = {state.name for state in self._step.plan.model.states}
        for state in self._states.values():
            if state.update == "replace" and state.name not in read:
                with self.b.scope(f"{self.path}/layers.{state.layer}"):
                    self._present(state, self.b("Identity", self._past(state)))

    def _convolve(self, op: Convolve, x: Value) -> Value:
        b, dtype = self.b, self._step.plan.target.dtype
        channels, _, taps = op.weight.shape
        state = self._states[op.states[0].name]
        # The fused operator's own state would keep a short row's pads.
        if isinstance(op, FusedConvolve) and self._unpadded and state.shape == (taps - 1, channels):
            fused, present = self._fused(op, x, self._past(state))
            self._present(state, present)
            return fused
        window, skipped = self._window(state, x, channels), state.shape[0] + 1 - taps
        if isinstance(op, FusedConvolve):
            return self._fused(op, x, b("Slice", window, [skipped], [state.shape[0]], [1]))[0]
        weight = b("Reshape", self._weights.vector(op.weight, dtype), [channels, taps])
        result = self._weights.vector(op.bias, dtype) if op.bias else None
        for tap in range(taps):
            inputs = b("Slice", window, [skipped + tap], [tap + 1 - taps or _TO_THE_END], [1])
            term = b("Mul", inputs, b("Gather", weight, b.const(tap), axis=1))
            result = b("Add", result, term) if result else term
        return b("Reshape", result, [-1, channels])

    def _fused(self, op: FusedConvolve, x: Value, past: Value) -> tuple[Value, Value]:
        b, dtype, channels = self.b, self._step.plan.target.dtype, op.weight.shape[0]
        weight = self._weights.vector(op.weight, dtype)
        result, present = b.several(
            "CausalConvWithState",
            2,
            self._by_row(x, channels),
            b.folded(op.weight, self.path, lambda: b("Reshape", weight, list(op.weight.shape))),
            self._weights.vector(op.bias, dtype) if op.bias else None,
            past,
            domain="com.microsoft",
            channels_last=1,
            activation="silu" if op.silu else None,
        )
        return b("Reshape", result, [-1, channels]), present

    def _window(self, state: State, x: Value, channels: int) -> Value:
        """The inputs after the earlier ones, from the next `channels` of the layer's state. The
        convolution that takes the last of them writes the state."""
        b, (length, width) = self.b, state.shape
        if state.layer not in self._convolved:
            self._convolved[state.layer] = self._past(state), []
        past, parts = self._convolved[state.layer]
        start = sum(taken for taken, _ in parts)
        if channels < width:
            past = b("Slice", past, [start], [start + channels], [2])
        window = b("Concat", past, self._by_row(x, channels), axis=1)
        kept = b("Gather", b("Reshape", window, [-1, channels]), self._kept(length + 1))
        parts.append((channels, kept))
        if start + channels == width:
            whole = b("Concat", *(part for _, part in parts), axis=2) if start else kept
            self._present(state, whole)
        return window

    def _recur(self, op: Recur, *operands: Value) -> Value:
        b, (state,) = self.b, op.states
        keys, values = op.key_heads * op.key_dim, op.heads * op.value_dim
        widths = keys, keys, values, op.heads, op.heads
        query, key, value, decay, *rates = map(self._by_row, operands, widths)
        # A pad leaves the state as it is if it neither decays it nor adds to it.
        gates = [self._without_pads(gate) for gate in (decay, *rates)]
        result, present = b.several(
            "LinearAttention",
            2,
            query,
            key if op.delta else self._without_pads(key),
            value,
            self._past(state),
            *gates,
            domain="com.microsoft",
            q_num_heads=op.key_heads,
            kv_num_heads=op.heads,
            scale=op.scale,
            update_rule="gated_delta" if op.delta else "gated",
        )
        self._present(state, present)
        return b("Reshape", result, [-1, values])

    def _past(self, state: State) -> Value:
        dtype = self._states[state.name].dtype
        assert dtype
        return self.b.input(state.name, dtype, ("batch", *state.shape))

    def _present(self, state: State, value: Value) -> None:
        dtype = self._states[state.name].dtype
        assert dtype
        self.b.output(value, state.output, dtype, ("batch", *state.shape))

    def _by_row(self, x: Value, width: int) -> Value:
        return self.b("Reshape", x, self._step.row_shape(width))

    def _without_pads(self, x: Value) -> Value:
        return x if self._unpadded else self.b("Mul", x, self._is_real())

    @once
    def _real(self) -> Value:
        """By way of `start`, which carries the step's checks even if no layer attends."""
        b, step = self.b, self._step
        return step.per_row(b("Sub", b("Add", step.start, step.real), step.start))

    @once
    def _is_real(self) -> Value:
        """[rows, size, 1] of 0 or 1."""
        b = self.b
        return b("Unsqueeze", b.cast(b("Less", self._step.columns, self._real()), "f32"), [2])

    @once
    def _kept(self, taps: int) -> Value:
        """[rows, taps - 1]: where each row's last real inputs are among all rows' windows."""
        b, step = self.b, self._step
        rows = step.per_row(counting(b, 0, step.batch()))
        firsts = b("Mul", rows, b("Add", step.on_device(step.size), taps - 1))
        return b("Add", b("Add", firsts, self._real()), list(range(taps - 1)))
