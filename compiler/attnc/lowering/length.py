"""The length that a graph keeps for itself, to refuse a step that its states do not fit.

genai feeds only caches and recurrent states, so the record is one more layer of those.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from attnc.ir.state import State
from attnc.options import StateType
from attnc.planning.decisions import Decision, decide
from attnc.planning.request import Request

LENGTH_CHECK = "length_check"

# Each type holds every whole number below this.
_BASES: dict[StateType, int] = {"f32": 1 << 24, "f16": 1 << 11, "bf16": 1 << 8, "int8": 1 << 7}

# Where the row ends; the furthest that it has reached; where its last image ends, if that moved
# its positions; where a stop token that ran alone left it.
Field = Literal["length", "furthest", "imaged", "stopped"]


@dataclass(frozen=True)
class Record:
    """Each field is `digits` digits in `base`, at the start of one `axis` of a state."""

    state: State
    axis: int
    fields: tuple[Field, ...]
    base: int
    digits: int

    @property
    def width(self) -> int:
        return len(self.fields) * self.digits


@dataclass(frozen=True)
class LengthPlan:
    """`states` are the graph's own. A caller that feeds zeros for them is not checked.

    A growing cache needs no `record`, since its shape is its length. genai's beam search leaves
    the cache `for_beams` empty or reorders it. With `defers`, a step of one token only writes the
    record, and the next longer step checks it.
    """

    on: bool = False
    states: tuple[State, ...] = ()
    record: Record | None = None
    for_beams: State | None = None
    defers: bool = False
    branches: bool = False
    relies_on: tuple[str, ...] = ()


def plan_length(request: Request, states: Sequence[State]) -> tuple[LengthPlan, Decision]:
    defers = not request.backend.checks_indices
    decision = decide(
        request,
        LENGTH_CHECK,
        "the graph keeps each row's length, and refuses a step that skips a token or follows a "
        "rewind that its states cannot serve",
        (request.io == "explicit", "the caller says where each row stands"),
        (defers and not request.may_branch, "a captured graph cannot wait for the device's answer"),
    )
    if not decision.on:
        return LengthPlan(), decision
    caches = [state for state in states if state.update != "replace"]
    recurrent = [state for state in states if state.update == "replace"]
    grows = any(state.update == "append" for state in caches)
    layer = len(request.spec.model.layers)
    plan = LengthPlan(on=True, defers=defers, branches=request.may_branch)
    wraps = not recurrent and any(state.update == "ring" for state in caches)
    wanted: dict[Field, bool] = {
        "length": True,
        "furthest": wraps,
        "imaged": request.spec.model.spatial and not recurrent,
        "stopped": defers,
    }
    fields = tuple(field for field in wanted if wanted[field])
    if recurrent:
        # There it is zeroed, saved and restored with the states that it describes.
        own = [
            replace(state, layer=layer) for state in recurrent if state.layer == recurrent[0].layer
        ]
        holder = max(own, key=lambda state: max(state.shape))
        record = _record(request, holder, 1 + holder.shape.index(max(holder.shape)), fields)
        plan = replace(
            plan, states=(*own,), record=record if record.width <= max(holder.shape) else None
        )
        if grows or not caches:
            shape = (caches[0].shape[0], 1, caches[0].shape[2]) if caches else (1, 1, 1)
            pair = _pair(request, layer, shape, grows)
            plan = replace(plan, states=(*own, *pair), for_beams=pair[0])
    elif caches and not grows:
        width = _record(request, caches[0], 3, fields).width
        heads, _, usual = caches[0].shape
        narrowed = {
            "genai_kv_heads_per_layer": heads > 1,
            "genai_head_size_per_layer": width != usual,
        }
        uses = tuple(name for name in narrowed if narrowed[name] and request.target.supports(name))
        heads = 1 if "genai_kv_heads_per_layer" in uses else heads
        width = width if "genai_head_size_per_layer" in uses else max(width, usual)
        pair = _pair(request, layer, (heads, 1, width), grows)
        record = _record(request, pair[0], 3, fields)
        plan = replace(plan, states=pair, record=record, for_beams=pair[0], relies_on=uses)
    return plan, decision


def _pair(request: Request, layer: int, shape: tuple[int, ...], grows: bool) -> tuple[State, ...]:
    """One slot is enough, though genai allocates as many as for any other cache."""
    dtype = request.target.cache_dtype
    key = State(layer, "key", shape, dtype, "append" if grows else "scatter", rewindable=True)
    return key, replace(key, part="value")


def _record(request: Request, state: State, axis: int, fields: tuple[Field, ...]) -> Record:
    assert state.dtype
    base, digits = _BASES[state.dtype], 1
    while base**digits <= request.capacity:
        digits += 1
    return Record(state, axis, fields, base, digits)
