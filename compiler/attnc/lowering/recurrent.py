"""What convolutions and recurrences ask of the runtime, and what their states rule out."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from attnc.diagnostics import error
from attnc.ir.recurrent import CONVOLUTION, RECURRENCE, Recur
from attnc.ir.state import State
from attnc.options import Need
from attnc.planning.request import Request

_SMALLEST = {CONVOLUTION: (1, 1), RECURRENCE: (1, 1, 1)}  # genai goes by their ranks
_RULED_OUT: dict[Need, str] = {
    "beams": "genai's beam search does not reorder a recurrent or convolution state",
    "rewind": "a recurrent or convolution state keeps no earlier version of itself",
}


def recurrence_capabilities(request: Request) -> list[str]:
    """Refuses a target that has no kernel for the model's recurrences."""
    model, target = request.spec.model, request.target
    if not any(isinstance(tensor.op, Recur) for tensor in model.decoder.tensors):
        return []
    if not target.supports("linear_attention"):
        release = target.first_with("linear_attention")
        raise error(
            f"`recur` cannot be compiled: {target.lack('linear_attention')}",
            request.spec.spans.get(target.to_blame("linear_attention")),
            f"pin `--ort {release}`" if release else None,
        )
    return ["linear_attention"]


def ruled_out(request: Request) -> dict[Need, str]:
    """Why the model lacks each ability that its states take away. Refuses a spec that needs one."""
    if not request.spec.model.replaced_states:
        return {}
    found = dict(_RULED_OUT)
    target = request.target
    captures = request.io == "genai" and request.backend.capture_option
    if captures and not target.supports("genai_recurrent_capture"):
        found["graph_capture"] = target.lack("genai_recurrent_capture")
    for need, why in found.items():
        if request.needs(need):
            raise error(f"the spec needs `{need}`, but {why}", request.spec.spans.get("needs"))
    return found


def unread_states(request: Request, states: Sequence[State]) -> Iterator[State]:
    """genai feeds a layer both kinds of state or neither, so a layer with one gets the other."""
    replaced = [state for state in states if state.update == "replace"]
    if request.io != "genai":
        return
    held = {(state.layer, state.part) for state in replaced}
    for state in replaced:
        other = CONVOLUTION if state.part == RECURRENCE else RECURRENCE
        if (state.layer, other) not in held:
            smallest = replace(state, part=other, shape=_SMALLEST[other])
            like = next((s for s in replaced if s.part == other), smallest)
            yield replace(like, layer=state.layer)
