"""Where the branch between phases sits: once at the top, or in each layer that needs one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from attnc.ir import program as p
from attnc.lowering.attention.assignment import LayerPlan, assign
from attnc.lowering.attention.schedule import SINGLE, When
from attnc.lowering.program import LoweredModel, PackedAttend
from attnc.lowering.rules import Phase
from attnc.lowering.storage import Quantised
from attnc.planning.decisions import Decision, decide
from attnc.planning.request import Request

TOP_BRANCH = "top_branch"


@dataclass(frozen=True)
class Program:
    """The decoder for the steps `when` a test holds. Without a `phase`, it serves both.

    An `integer` one multiplies by int8 rows that it makes from the quantised blocks.
    """

    name: str
    phase: Phase | None = None
    when: When | None = None
    integer: bool = False


@dataclass(frozen=True)
class Phases:
    """One program, or two, of which the first runs if its test holds.

    The `tail` is computed once, after them, so that its weights are packed once.
    """

    layers: Mapping[int, LayerPlan]
    programs: tuple[Program, ...]
    tail: frozenset[p.Tensor] = field(default=frozenset(), repr=False)


def plan_phases(request: Request, lowered: LoweredModel) -> tuple[Phases, Decision]:
    groups, layers = {planned.group: planned for planned in lowered.groups}, {}
    for instruction in lowered.instructions.values():
        op = instruction.op.attend if isinstance(instruction.op, PackedAttend) else instruction.op
        if isinstance(op, p.Attend):
            planned, last_only = groups[op.layer.group], instruction.last_only
            layers[op.layer.index] = assign(request, planned, op.layer, last_only=last_only)
    phases = Phases(layers, (Program("any"),))
    alike = not lowered.step.lean and all(each.dispatch == "none" for each in layers.values())
    decision = decide(
        request,
        TOP_BRANCH,
        "one If chooses between a program for one token and one for several, so no layer branches",
        request.no_branches,
        (alike, "both phases have the same parts"),
        (_packs(request, lowered), "ORT would pack each weight once for each program"),
    )
    if decision.on:
        programs = Program("decode", "decode", SINGLE), Program("prefill", "prefill")
        phases = replace(phases, programs=programs)
    return phases, decision


def _packs(request: Request, lowered: LoweredModel) -> bool:
    """Whether a kernel keeps a copy of its weights in a layout of its own."""
    quantised = any(isinstance(item, Quantised) for item in lowered.storage.items)
    return quantised or request.backend.packs_floats
