"""`needs = [scoring]`: logits for every token, each of them accurate."""

from __future__ import annotations

import glob
from dataclasses import replace

from attnc.diagnostics import error
from attnc.lowering.quantisation import heads_of
from attnc.lowering.storage import Quantised, Storage
from attnc.options import FOUR_BIT_QUANTS, Logits, Need
from attnc.planning.request import Request
from attnc.targets.target import Target


def with_accurate_head(request: Request) -> Target:
    """Sampling reads the likeliest tokens' logits, and scoring any token's."""
    target = request.target
    if not (request.needs("scoring") and target.quant in (*FOUR_BIT_QUANTS, "int8_fast")):
        return target
    names = sorted(glob.escape(head.name) for head in heads_of(request.spec.model))
    return replace(target, quant_overrides=(*target.quant_overrides, *((n, "int8") for n in names)))


def scoring_ability(request: Request, storage: Storage, logits: Logits) -> dict[Need, str | None]:
    """Its obstacle, if it has one. Raises `AttncError` if the spec needs it and it has."""
    heads = heads_of(request.spec.model)
    coarse = any(
        isinstance(item, Quantised) and item.bits < 8 and not item.exact
        for item in storage.items
        if any(part.weight in heads for part in item.parts)
    )
    if logits == "all" and not coarse:
        return {"scoring": None}
    if not request.needs("scoring"):
        return {"scoring": "the graph is built for it only with `--need scoring`"}
    why = "`quant_overrides` gives the head 4 bits" if coarse else "`--logits last` leaves some out"
    message = f"the spec needs `scoring`, which reads every logit of every token, but {why}"
    raise error(message, request.spec.spans.get("needs"))
