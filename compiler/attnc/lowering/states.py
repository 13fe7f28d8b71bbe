"""The model's states, with the update, slots and dtype of each settled."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from attnc.ir.state import State
from attnc.lowering.attention.schedule import GroupPlan
from attnc.lowering.recurrent import unread_states
from attnc.planning.request import Request


def settle_states(request: Request, groups: Sequence[GroupPlan]) -> tuple[State, ...]:
    owners = {layer.index: planned for planned in groups for layer in planned.owners}
    states = []
    for state in request.spec.model.states:
        state = replace(state, dtype=state.dtype or request.target.dtype)
        if state.update == "append":
            planned, (heads, _, width) = owners[state.layer], state.shape
            if planned.buffers_of(state.layer)[0][0] != state.layer:
                continue  # its latent is in another layer's buffer
            state = replace(
                state,
                dtype=request.target.cache_dtype,
                shape=(heads, planned.slots, width),
                update=planned.update,
                # GroupQueryAttention shifts its rows to evict, after which no rewind is safe.
                rewindable=not (planned.update == "ring" and planned.form == "gqa"),
                reach=planned.facts.kept + planned.facts.window
                if planned.update == "ring" and planned.form != "gqa"
                else planned.facts.reach,
            )
        states.append(state)
    return (*states, *unread_states(request, states))
