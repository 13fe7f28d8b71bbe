"""Computes for the last token alone what only the last token's logits depend on."""

from __future__ import annotations

from dataclasses import replace

from attnc.ir import program as p
from attnc.lowering.program import LoweredModel
from attnc.lowering.rules import Rule


def slice_last_token(lowered: LoweredModel, *, queries: bool = False) -> LoweredModel:
    """With `queries`, attention too may do without the queries of earlier tokens."""
    if lowered.logits == "all":
        return lowered
    tensors = lowered.model.decoder.tensors
    whole: set[p.Tensor] = set()
    able = {g.group for g in lowered.groups if queries and not g.group.scores}
    for tensor in reversed(tensors):
        if isinstance(tensor.op, p.Attend) and tensor.op.layer.group in able:
            whole.update(tensor.inputs[1:])
        elif tensor.op.mixes_rows:
            whole.add(tensor)
        if tensor in whole:
            whole.update(tensor.inputs)
    for product in lowered.storage.products.values():
        if whole.intersection(product.members):  # it cannot run on two sets of rows
            whole.update(product.members)
    last = (tensor for tensor in tensors if tensor not in whole or not tensor.has_rows)
    return lowered.with_instructions(
        {tensor: replace(lowered.instructions[tensor], last_only=True) for tensor in last}
    )


LAST_QUERY: Rule[LoweredModel] = Rule(
    "last_query",
    "layers after the last cache write attend for the last token only",
    lambda _, lowered: slice_last_token(lowered, queries=True),
    phase="prefill",
    obstacles=lambda request, lowered: [
        (lowered.logits == "all", "every token's logits are asked for"),
        (
            any(planned.form in ("internal", "gqa") for planned in lowered.groups),
            "this form's operator also writes the cache",
        ),
        (
            not request.may_branch and any(planned.schedule.static for planned in lowered.groups),
            request.no_branches[1],
        ),
        (
            request.backend.costly_launches
            and not any(request.borrows(planned.group) for planned in lowered.groups),
            "no layer borrows a cache, so it would save too little for its launches",
        ),
    ],
)
