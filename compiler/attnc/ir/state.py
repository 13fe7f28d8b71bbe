"""What a model carries from one step to the next."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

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


def joined(states: Iterable[State]) -> tuple[State, ...]:
    """genai feeds a layer one state of each name, so those that share a name lie side by side on
    the last axis. The other axes are as long as any needs."""
    found: dict[str, State] = {}
    for state in states:
        if earlier := found.get(state.name):
            *outer, _ = map(max, earlier.shape, state.shape)
            state = replace(state, shape=(*outer, earlier.shape[-1] + state.shape[-1]))
        found[state.name] = state
    return tuple(found.values())
