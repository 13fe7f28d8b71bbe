"""A genai application's mistakes that show in a step's inputs, before anything is computed."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from attnc.emission.graph import Builder, Inline, Shape, Value
from attnc.emission.sharing import require_zero
from attnc.ir.adapters import marker_inputs
from attnc.ir.state import State
from attnc.lowering.plan import Plan

SKIPPED = (
    "the last generated token was never run, so make a new generator. Before appending, call "
    "get_logits() if no stop token ended the reply. With speculation, rewind one token and send "
    "it again"
)
AFTER_THE_STOP = (
    "genai has run a stop token in the place of the last token, so make a new generator. After a "
    "reply that a stop token ended, append without calling get_logits()"
)
_EITHER = f"this cache cannot be rewound, or {AFTER_THE_STOP}"
PADDED = (
    "a row of the batch begins or ends with padding that genai takes for text, so pad on the "
    "right with the pad_token_id in genai_config.json"
)
_ADAPTERS = "only one adapter may be active, so make a new generator for each"
_BEAMS = "beam search needs a cache that grows, so compile with --need beams"
NO_BEAMS = "beam search does not reorder a recurrent state, so set num_beams to 1"


def own_shape(state: State, grown: str = "kept") -> Shape:
    """The axis of slots has a name of its own, since a caller may give it any size."""
    if state.update == "replace":
        return "batch", *state.shape
    return "batch", state.shape[0], grown if state.update == "append" else "kept", state.shape[2]


def own_input(b: Builder, state: State) -> Value:
    assert state.dtype
    return b.input(state.name, state.dtype, own_shape(state))


def beams_check(b: Builder, plan: Plan) -> Iterator[Value]:
    """genai's beam search allocates no fixed buffer, and a kernel would say so less clearly."""
    if (state := plan.length.for_beams) and state.update != "append":
        empty = b("Equal", b("Shape", own_input(b, state), start=2, end=3), 0)
        yield require_zero(b, b.cast(empty, "i64"), NO_BEAMS if plan.state_bytes else _BEAMS)


def shape_checks(b: Builder, plan: Plan, size: Value, mask: Value | None) -> Iterator[Value]:
    """Zeros on the host, or errors. They come first, since kernels would fail less clearly."""
    growing = (state for state in plan.states if state.update == "append")
    if plan.length.on and mask and (state := next(growing, None)):
        assert state.dtype
        past = b.input(state.name, state.dtype, ("batch", state.shape[0], "past", state.shape[2]))
        held = b("Shape", past, start=2, end=3)
        back = b("Sub", b("Add", held, size), b("Shape", mask, start=1))
        yield require_zero(b, b("Max", b("Neg", back), 0), SKIPPED)
        message = _EITHER if plan.abilities["rewind"] else AFTER_THE_STOP
        yield require_zero(b, b("Max", back, 0), message)
    if markers := marker_inputs([name for name, _ in plan.model.switchable]):
        counts = [b("Shape", _marker(b, name)) for name in markers.values()]
        active = functools.reduce(lambda x, y: b("Add", x, y), counts)
        yield require_zero(b, b("Div", active, 2), _ADAPTERS)


def _marker(b: Builder, name: str) -> Value:
    value = b.input(name, "f32", (f"{name}.count",))
    if all(constant.value is not value for constant in b.graph.inline):
        b.graph.inline.append(Inline(value, []))
    return value


def foreign_padding(b: Builder, plan: Plan, ids: Value, mask: Value, start: Value) -> Value:
    """Not 0 if a batch's first step has padding, and genai found none.

    One id that begins or ends every row is no padding, since the longest row has none.
    """
    padding = plan.padding_tokens or (-1,)
    size = b("Shape", ids, start=1)
    last = b("Sub", size, 1)
    inner = b("Concat", [0], last, b("Min", last, 1), b("Max", b("Sub", size, 2), 0), axis=0)
    edges = b("Unsqueeze", b("Gather", ids, inner, axis=1), [2])
    pads = b("ReduceMax", b.cast(b("Equal", edges, [*padding]), "i64"), [2], keepdims=0)
    outer, within = b.several("Split", 2, pads, axis=1, num_outputs=2)
    uneven = b("Sub", outer, b("ReduceMin", outer, [0]))
    found = b("ReduceMax", b("Max", uneven, b("Mul", outer, within)), [1], keepdims=0)
    return b("Max", b("Min", found, b("ReduceMin", mask, keepdims=0), b("Sub", 1, start)), 0)
