"""Gives each attention group its kernels: a correct schedule, which the backend's rules improve."""

from __future__ import annotations

from dataclasses import replace

from attnc.backends.kernels import Prediction
from attnc.lowering import decode, folding, prefill
from attnc.lowering.gqa import gqa_kernel
from attnc.lowering.rules import Phase, apply_rules
from attnc.lowering.schedule import GroupPlan, Kernel, Schedule
from attnc.planning.caches import CachePlan
from attnc.planning.forms import maskless_call
from attnc.planning.request import Request

RULES = (*folding.RULES, *decode.RULES, *prefill.RULES)

# ORT's product kernel works on this many columns at once, so as many queries waste none of it.
_KERNEL_COLUMNS = 16


def lower_attention(request: Request, cache: CachePlan) -> GroupPlan:
    if cache.form == "gqa":
        kernel = gqa_kernel(request, cache)
        relies_on = (*cache.relies_on, *(["gqa_padded_steps"] if kernel.counts_pads else []))
        cache = replace(cache, relies_on=relies_on)
        planned = GroupPlan(**vars(cache), schedule=Schedule((kernel,), (kernel,)), kernels={})
    else:
        planned = GroupPlan(**vars(cache), schedule=_first_schedule(request, cache), kernels={})
        planned = apply_rules(request, RULES, planned)
    phases: tuple[Phase, ...] = ("prefill", "decode")
    return replace(planned, kernels={p: _predict(request, planned, p) for p in phases})


def _first_schedule(request: Request, cache: CachePlan) -> Schedule:
    sharing, plain = cache.group.heads // cache.group.kv_heads, cache.uses("plain_attention")
    several = Kernel(
        "short",
        "MatMul" if plain else "Attention",
        folded=sharing > 1 and (plain or cache.uses("folded_heads")),
        masked=cache.form != "maskless",
    )
    one = replace(several, name="decode")
    if sharing >= _KERNEL_COLUMNS:
        one = replace(one, products="keys_first")
    if cache.update != "ring":
        return Schedule((one,), (several,))
    # One query reads a ring as it lies. Several need its keys in order.
    return Schedule((one,), (several,), "branch" if request.may_branch else "select")


def _predict(request: Request, planned: GroupPlan, phase: Phase) -> Prediction:
    group, schedule = planned.group, planned.schedule
    kernel = (schedule.decode if phase == "decode" else schedule.prefill)[-1]
    if kernel.operator == "MatMul":
        return Prediction("MatMul", "plain operators stand in for Attention")
    grows = planned.update == "append"
    call = replace(
        maskless_call(group),
        heads=group.kv_heads if kernel.folded else group.heads,
        single_query=phase == "decode" and not kernel.folded,
        mask=kernel.masked,
        nonpad=not (grows or group.scores),
        past=grows,
        aligned=not grows,
    )
    backend = request.backend
    predict = backend.predict if kernel.operator == "Attention" else backend.predict_gqa
    return predict(request.target, call)
