"""A program of its own for long steps, whose 4-bit products are ORT's integer one.

It makes int8 rows from the stored blocks in each step, so it packs nothing at load.
"""

from __future__ import annotations

import math
from dataclasses import replace

from attnc.ir import program as p
from attnc.ir.head_linear import HeadLinear
from attnc.lowering.attention.schedule import When
from attnc.lowering.phases import Phases, Program
from attnc.lowering.program import LoweredModel
from attnc.lowering.quantisation import heads_of
from attnc.lowering.storage import Quantised
from attnc.planning.decisions import decide, lacks
from attnc.planning.request import Request

LONG_PROMPTS = "long_prompts"
_CAPABILITY = "integer_product"
# The tokens in all of a step's rows from which the faster product repays making its weights.
SHORTEST = 448
# ORT packs the other matrices once for each program. This share of all weights may be such.
_MOST_PACKED_TWICE = 0.05


def plan_long_prompts(
    request: Request, lowered: LoweredModel, phases: Phases, *, browser: bool
) -> tuple[LoweredModel, Phases]:
    storage, tail = lowered.storage, _tail(lowered)
    body = [t for t in lowered.model.decoder.tensors if t not in tail]
    matrices = {t: storage.products[t].matrix for t in body if t in storage.products}
    converted = {t: m for t, m in matrices.items() if isinstance(m, Quantised) and m.row_scales}
    if not converted:
        return lowered, phases
    # MatMulNBits is faster on long blocks, so there is less to gain from each token.
    shortest = SHORTEST * (3 if all(m.block >= 128 for m in converted.values()) else 1)
    others = (t for t in body if isinstance(t.op, p.Linear | HeadLinear) and t not in converted)
    twice = sum(math.prod(weight.shape) for t in others for weight in t.op.weights)
    total = sum(math.prod(weight.shape) for weight in lowered.model.weights)
    decision = decide(
        request,
        LONG_PROMPTS,
        f"a step of {SHORTEST} tokens or more (with blocks of 128, {3 * SHORTEST}) makes int8 rows "
        "for the faster integer product",
        request.no_branches,
        *lacks(request, _CAPABILITY),
        (browser, "it has not been measured in a browser"),
        (request.capacity < shortest, f"no prompt has {shortest} tokens"),
        (bool(storage.experts), "an expert sees too few tokens, and would be packed twice"),
        (twice > _MOST_PACKED_TWICE * total, "ORT would pack the matrices in floats twice"),
    )
    if decision.on:
        long = Program("long", "prefill", When(tokens_above=shortest - 1), integer=True)
        phases = replace(phases, programs=(long, Program("short")), tail=tail)
        lowered = replace(lowered, relies_on=(*lowered.relies_on, _CAPABILITY))
    return replace(lowered, decisions=(*lowered.decisions, decision)), phases


def _tail(lowered: LoweredModel) -> frozenset[p.Tensor]:
    """What is computed for each row's last token alone, the head, and all that follows."""
    heads, tail = heads_of(lowered.model), set[p.Tensor]()
    for tensor in lowered.model.decoder.tensors:
        product = lowered.storage.products.get(tensor)
        ops = (member.op for member in (product.members if product else ()))
        is_head = any(isinstance(op, p.Linear) and op.weight in heads for op in ops)
        last_only = lowered.instructions[tensor].last_only and tensor.has_rows
        if is_head or last_only or not tail.isdisjoint(tensor.inputs):
            tail.add(tensor)
    return frozenset(tail)
