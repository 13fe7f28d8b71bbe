"""Where a ring keeps each position."""

from __future__ import annotations

from attnc.emission.attention.caches.buffers import Buffers, GroupPart
from attnc.emission.graph import Value
from attnc.emission.sharing import once, require_zero


class Ring(GroupPart):
    """The first `kept` positions stay in their slots, and later ones go round the others.

    Slots fill in order, so slot j holds a token once position j is written.
    """

    @once
    def length(self) -> Value:
        """The slots in use, on the host.

        genai allocates more for a `chunk_size`. They stay empty, so that a ring which is exactly
        its window needs no mask.
        """
        b, slots = self.b, self.step.shared(Buffers, self.group).slots()
        length = b("Min", slots, self.planned.slots)
        if self.step.plan.step.checks:
            return length
        # genai would allow a rewind into those slots, and this graph could not refuse it.
        message = "a captured graph cannot use an enlarged ring, so leave chunk_size unset"
        return b("Add", length, require_zero(b, b("Sub", slots, length), message))

    @once
    def filled(self) -> Value:
        """How many slots hold a token after the step."""
        return self.b("Min", self.step.length(), self._slots())

    @once
    def next_slot(self) -> Value:
        """Where a step of one token is written."""
        slot = self.slot(self.step.start)
        return self.checked(slot) if self.step.plan.backend.checks_indices else slot

    def checked(self, value: Value) -> Value:
        """`value`, or an error if the buffer is too short for the keys that it must hold."""
        b, step, facts = self.b, self.step, self.planned.facts
        if not step.plan.step.checks:
            return value
        reach = facts.kept + facts.window
        short = b("Max", b("Sub", b("Min", step.length(), reach), self._slots()), 0)
        message = (
            f"the length is beyond this ring, which has fewer slots than its window of {reach}"
        )
        return b("Add", value, step.require_zero(short, message))

    def slot(self, positions: Value) -> Value:
        """Of positions that are 0 or more."""
        b, kept = self.b, self.planned.facts.kept
        if not kept:
            return self._remainder(positions)
        later = b("Max", b("Sub", positions, kept), 0)
        return b("Add", b("Min", positions, kept), self._remainder(later))

    def held(self, slots: Value, last: Value) -> Value:
        """The position in each filled slot once `last` is written."""
        b, kept = self.b, self.planned.facts.kept
        # Whole turns keep the difference above 0 for a slot that is still empty.
        turns = b("Mul", self._turning(), self._slots()) if kept else self._turning()
        held = b("Sub", last, self._remainder(b("Sub", b("Add", last, turns), slots)))
        return b("Where", b("Less", slots, kept), slots, held) if kept else held

    def _slots(self) -> Value:
        return self.step.on_device(self.length())

    @once
    def _turning(self) -> Value:
        b, kept = self.b, self.planned.facts.kept
        return b("Max", b("Sub", self._slots(), kept), 1) if kept else self._slots()

    def _remainder(self, x: Value) -> Value:
        b, divisor = self.b, self._turning()
        if not self.step.readback_waits:
            return b("Mod", x, divisor)
        # Mod would wait for the device to see that its divisor is not 0, and cannot be captured.
        return b("Sub", x, b("Mul", b("Div", x, divisor), divisor))
