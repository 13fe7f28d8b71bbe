"""What a model carries from one step to the next."""

from __future__ import annotations

from dataclasses import dataclass

from attnc.options import StateType, StateUpdate

Update = StateUpdate


@dataclass(frozen=True)
class State:
    """One tensor that is a graph input before a step and a graph output after it.

    `shape` leaves out the batch axis. Unless the update is `replace`, it is [heads, slots, width]:
    `append` adds slots to none, `scatter` writes position p in slot p, and `ring` reuses the slots
    of positions that are more than `reach` back. A `dtype` of None is the target's. An operation
    declares `append` or `replace`, and planning settles the update, the slots and the dtype.
    """

    layer: int
    part: str
    shape: tuple[int, ...]
    dtype: StateType | None
    update: Update
    rewindable: bool
    reach: int | None = None

    @property
    def name(self) -> str:
        return f"past_key_values.{self.layer}.{self.part}"

    @property
    def output(self) -> str:
        return f"present.{self.layer}.{self.part}"
