"""Where a ring keeps each position."""

from __future__ import annotations

from dataclasses import dataclass

from attnc.emission.graph import Operand, Value
from attnc.emission.step import Step


@dataclass(frozen=True)
class Ring:
    """The first `kept` positions stay in their slots, and later ones go round the others.

    `slots` is read from a buffer, because genai allocates fewer for a short `max_length` and more
    for a `chunk_size`. Slots fill in order, so slot j holds a token once position j is written.
    """

    step: Step
    slots: Value
    kept: int = 0

    def slot(self, positions: Value) -> Value:
        """Of positions that are 0 or more."""
        if not self.kept:
            return self._remainder(positions, self.slots)
        b = self.step.b
        later = b("Max", b("Sub", positions, self.kept), 0)
        return b("Add", b("Min", positions, self.kept), self._remainder(later, self._turning()))

    def held(self, slots: Value, last: Value) -> Value:
        """The position in each filled slot once `last` is written."""
        b, turning = self.step.b, self._turning()
        # Whole turns keep the difference above 0 for a slot that is still empty.
        turns = b("Mul", turning, self.slots) if self.kept else turning
        age = self._remainder(b("Sub", b("Add", last, turns), slots), turning)
        held = b("Sub", last, age)
        return b("Where", b("Less", slots, self.kept), slots, held) if self.kept else held

    def _turning(self) -> Value:
        b = self.step.b
        return b("Max", b("Sub", self.slots, self.kept), 1) if self.kept else self.slots

    def _remainder(self, x: Value, divisor: Operand) -> Value:
        b = self.step.b
        if not self.step.separate_device:
            return b("Mod", x, divisor)
        # Mod would wait for the device to see that its divisor is not 0, and cannot be captured.
        return b("Sub", x, b("Mul", b("Div", x, divisor), divisor))
