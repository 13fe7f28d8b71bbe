"""The plan. The graph, the configs, `explain` and the lock file are all views of it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from attnc.backends.backend import Backend
from attnc.backends.kernels import Prediction
from attnc.backends.registry import BACKENDS
from attnc.diagnostics import Diagnostic
from attnc.ir.model import Model, Spec
from attnc.ir.program import Tensor
from attnc.ir.state import State
from attnc.lowering.attention.schedule import GroupPlan
from attnc.lowering.length import LengthPlan
from attnc.lowering.phases import Phases
from attnc.lowering.program import Instruction
from attnc.lowering.rules import Phase
from attnc.lowering.step import StepPlan
from attnc.lowering.step_limits import StepLimits
from attnc.lowering.storage import Storage
from attnc.options import DTYPE_BYTES, Io, Logits, Need
from attnc.planning.decisions import Decision
from attnc.targets.target import Target

__all__ = ["Decision", "GroupPlan", "Plan"]


class CacheScales(NamedTuple):
    """For each KV head and channel of one layer, the size of one step of int8."""

    key: list[list[float]]
    value: list[list[float]]


class AlikeLayers(NamedTuple):
    """Layers of one group, with the kernel that ONNX Runtime should run for them in each phase."""

    layers: list[int]
    predicted: dict[Phase, Prediction]


@dataclass(frozen=True)
class Plan:
    """How one spec is compiled for one target.

    `relies_on` names the capabilities that the graph and its config use. `abilities` maps each
    thing that a spec can list in `needs` to None if the model has it, or else to why it has not.
    `session_options` are the decoder's, as genai's config spells them. An int8 cache's
    `cache_scales`, by layer, are read from `scales_file` when the weights are. So are the
    tokenizer's `stop_tokens`, and the `padding_tokens` that an application may pad with.
    """

    spec: Spec
    target: Target
    capacity: int
    io: Io
    logits: Logits
    groups: tuple[GroupPlan, ...]
    phases: Phases
    step: StepPlan
    states: tuple[State, ...]
    length: LengthPlan
    instructions: Mapping[Tensor, Instruction] = field(repr=False)
    decisions: tuple[Decision, ...]
    storage: Storage
    session_options: Mapping[str, object]
    relies_on: tuple[str, ...]
    abilities: Mapping[Need, str | None]
    step_limits: StepLimits
    limits: tuple[str, ...]
    warnings: tuple[Diagnostic, ...]
    scales_file: Path
    cache_scales: Mapping[int, CacheScales] = field(default_factory=dict, repr=False)
    stop_tokens: tuple[int, ...] = ()
    padding_tokens: tuple[int, ...] = ()

    @property
    def model(self) -> Model:
        return self.spec.model

    @property
    def backend(self) -> Backend:
        return BACKENDS[self.target.provider]

    @property
    def fixed_buffers(self) -> bool:
        """Whether no cache grows."""
        return all(planned.update != "append" for planned in self.groups)

    @property
    def state_bytes(self) -> int:
        """Bytes of one sequence's convolution and recurrent states."""
        replaced = (state for state in self.states if state.update == "replace")
        return sum(math.prod(s.shape) * DTYPE_BYTES[s.dtype or self.target.dtype] for s in replaced)

    def uses(self, name: str) -> bool:
        return any(d.on and d.name == name for d in self.decisions)

    def kernels(self, planned: GroupPlan) -> list[AlikeLayers]:
        found: dict[object, AlikeLayers] = {}
        for layer in planned.layers:
            phases = self.phases.layers[layer.index].phases
            predicted = {phase: parts.predicted for phase, parts in phases.items()}
            alike = found.setdefault(tuple(predicted.values()), AlikeLayers([], predicted))
            alike.layers.append(layer.index)
        return list(found.values())

    def cache_bytes(self, planned: GroupPlan, slots: int | None = None) -> int:
        """Bytes of one sequence's keys and values in a group, at `slots` or as planned."""
        row = (
            2
            * planned.group.kv_heads
            * planned.group.head_dim
            * DTYPE_BYTES[self.target.cache_dtype]
        )
        return row * (slots or planned.slots) * (len(planned.owners) - len(planned.latents) // 2)
