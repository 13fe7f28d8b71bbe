"""The plan. The graph, the configs, `explain` and the lock file are all views of it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from attnc.diagnostics import Diagnostic
from attnc.ir.attention import Group, Layer
from attnc.ir.model import Model, Spec
from attnc.ir.proofs import MaskFacts
from attnc.ir.state import State
from attnc.options import DTYPE_BYTES, Form, Io, Logits, Need
from attnc.planning.storage import Storage
from attnc.targets.kernels import Prediction
from attnc.targets.target import Target

Phase = Literal["prefill", "decode"]


@dataclass(frozen=True)
class Decision:
    """A named optimisation, and why it is on or off."""

    name: str
    on: bool
    reason: str


@dataclass(frozen=True)
class Workaround:
    """What the graph does because the target lacks `capability`, until the release `retired_in`."""

    name: str
    capability: str
    description: str
    retired_in: str | None


@dataclass(frozen=True)
class GroupPlan:
    """`slots` is the length of each cache at full capacity. `rejected` says why each form lost."""

    group: Group
    layers: tuple[Layer, ...]
    facts: MaskFacts
    form: Form
    reason: str
    rejected: Mapping[Form, str]
    slots: int
    decisions: tuple[Decision, ...]
    workarounds: tuple[Workaround, ...]
    kernels: Mapping[Phase, Prediction]

    @property
    def owners(self) -> tuple[Layer, ...]:
        return tuple(layer for layer in self.layers if layer.lender is None)

    def uses(self, name: str) -> bool:
        """Whether the named optimisation or workaround is in the graph."""
        chosen = (d.name for d in self.decisions if d.on)
        return name in chosen or any(w.name == name for w in self.workarounds)


@dataclass(frozen=True)
class Plan:
    """How one spec is compiled for one target.

    `relies_on` names the capabilities that the graph and its config use. `abilities` maps each
    thing that a spec can list in `needs` to None if the model has it, or else to why it has not.
    """

    spec: Spec
    target: Target
    capacity: int
    io: Io
    logits: Logits
    groups: tuple[GroupPlan, ...]
    decisions: tuple[Decision, ...]
    storage: Storage
    relies_on: tuple[str, ...]
    abilities: Mapping[Need, str | None]
    limits: tuple[str, ...]
    warnings: tuple[Diagnostic, ...]

    @property
    def model(self) -> Model:
        return self.spec.model

    @property
    def fixed_buffers(self) -> bool:
        return self.groups[0].form != "internal"

    @property
    def may_branch(self) -> bool:
        """Whether the graph may hold If and Loop."""
        return self.target.provider == "cpu" and "graph_capture" not in self.spec.cache.needs

    @property
    def states(self) -> tuple[State, ...]:
        """Every state of the model, with its update, slots and dtype settled."""
        owners = {layer.index: planned for planned in self.groups for layer in planned.owners}
        states = []
        for state in self.model.states:
            state = replace(state, dtype=state.dtype or self.target.dtype)
            if state.update == "append":
                planned, (heads, _, width) = owners[state.layer], state.shape
                ring = planned.uses("ring")
                state = replace(
                    state,
                    shape=(heads, planned.slots, width),
                    update="ring" if ring else "scatter" if self.fixed_buffers else "append",
                    rewindable=not (ring and planned.form == "gqa"),
                    reach=planned.facts.reach,
                )
            states.append(state)
        return tuple(states)

    def uses(self, name: str) -> bool:
        return any(d.on and d.name == name for d in self.decisions)

    def of(self, group: Group) -> GroupPlan:
        return next(planned for planned in self.groups if planned.group is group)

    def cache_bytes(self, planned: GroupPlan, slots: int | None = None) -> int:
        """Bytes of one sequence's keys and values in a group, at `slots` or as planned."""
        row = 2 * planned.group.kv_heads * planned.group.head_dim * DTYPE_BYTES[self.target.dtype]
        return row * (slots or planned.slots) * len(planned.owners)
