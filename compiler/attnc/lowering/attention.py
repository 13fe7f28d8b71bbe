"""Gives each attention group its kernels: a correct schedule, which the backend's rules improve."""

from __future__ import annotations

from dataclasses import replace

from attnc.backends.kernels import Prediction
from attnc.lowering import contrib_attention, decode, folding, prefill, static
from attnc.lowering.gqa import gqa_schedule
from attnc.lowering.prediction import predict
from attnc.lowering.rules import Phase, apply_rules
from attnc.lowering.schedule import GqaKernel, GroupPlan, Kernel, Schedule
from attnc.planning.caches import CachePlan
from attnc.planning.request import Request

RULES = (*folding.RULES, *decode.RULES, *prefill.RULES, *static.RULES, *contrib_attention.RULES)

# ORT's product kernel works on this many columns at once, so as many queries waste none of it.
_KERNEL_COLUMNS = 16


def lower_attention(request: Request, cache: CachePlan) -> GroupPlan:
    if cache.form == "gqa":
        schedule = gqa_schedule(request, cache)
        if any(isinstance(k, GqaKernel) and k.counts_pads for k in schedule.prefill):
            cache = replace(cache, relies_on=(*cache.relies_on, "gqa_padded_steps"))
        planned = GroupPlan(**vars(cache), schedule=schedule, kernels={})
    else:
        planned = GroupPlan(**vars(cache), schedule=_first_schedule(request, cache), kernels={})
        planned = apply_rules(request, RULES, planned)
        if planned.schedule.static:
            planned = static.settle_dispatch(request, planned)
    # Those of a long prompt, and of a token in a buffer of the planned size.
    prompt = planned.schedule.prefill[0]
    token = planned.schedule.decode[0]
    if contrib := planned.schedule.contrib:
        prompt, token = contrib.prefill or prompt, contrib.decode or contrib.reader or token
    kernels: dict[Phase, Prediction] = {
        "prefill": predict(request, planned, prompt, single=False),
        "decode": predict(request, planned, token, single=True),
    }
    return replace(planned, kernels=kernels)


def _first_schedule(request: Request, cache: CachePlan) -> Schedule:
    sharing, plain = cache.group.heads // cache.group.kv_heads, cache.plain
    several = Kernel(
        "short",
        "MatMul" if plain else "Attention",
        folded=sharing > 1 and (plain or cache.uses("folded_heads")),
        masked=cache.form != "maskless",
    )
    one = replace(several, name="decode")
    if sharing >= _KERNEL_COLUMNS:
        one = replace(one, products="keys_first")
    ring = cache.update == "ring"
    if cache.update != "append" and (
        request.backend.separate_device or (ring and cache.facts.kept)
    ):
        return Schedule((one,), (replace(several, keys="tiles") if ring else several,), static=True)
    if not ring:
        return Schedule((one,), (several,))
    # One query reads a ring as it lies. Several need its keys in order.
    return Schedule((one,), (several,), "branch" if request.may_branch else "select")
