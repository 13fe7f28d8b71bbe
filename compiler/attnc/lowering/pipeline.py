"""From a checked spec to a plan: planning, then each lowering pass in turn."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from attnc.diagnostics import did_you_mean, error
from attnc.ir.model import Spec
from attnc.lowering import limits
from attnc.lowering.attention import groups as attention
from attnc.lowering.attention.schedule import GroupPlan
from attnc.lowering.convolutions import FUSED_CONVOLUTION
from attnc.lowering.embedding import HOST_EMBEDDING
from attnc.lowering.experts import FUSED_EXPERTS, capture_obstacle, expert_limits, expert_warnings
from attnc.lowering.fp4_experts import FP4_EXPERTS
from attnc.lowering.fusion import JOINT_NORMS, pack_attention
from attnc.lowering.int8_cache import scales_file
from attnc.lowering.last_token import LAST_QUERY, slice_last_token
from attnc.lowering.layouts import BrowserLayout
from attnc.lowering.length import LENGTH_CHECK, plan_length
from attnc.lowering.long_prompts import LONG_PROMPTS, plan_long_prompts
from attnc.lowering.phases import TOP_BRANCH, plan_phases
from attnc.lowering.plan import Plan
from attnc.lowering.program import LoweredModel
from attnc.lowering.recurrent import recurrence_capabilities
from attnc.lowering.rules import Rule, apply_rules
from attnc.lowering.scoring import scoring_ability, with_accurate_head
from attnc.lowering.skip_norms import SKIP_NORMS
from attnc.lowering.states import settle_states
from attnc.lowering.step import StepPlan, plan_step
from attnc.lowering.step_limits import step_limits
from attnc.lowering.storage_plan import plan_storage
from attnc.lowering.towers import FUSED_CLIPS, against_capture, lower_towers, tower_limits
from attnc.lowering.weight_only import WEIGHT_ONLY_GEMM
from attnc.lowering.widening import NARROW_NORMS, instructions_of
from attnc.options import IOS, Logits, Options, choose
from attnc.planning.caches import plan_caches
from attnc.planning.decisions import Decision, decide
from attnc.planning.genai import genai_needs, settle_logits
from attnc.planning.latents import PAIRED_LATENTS
from attnc.planning.request import Request, settle_capacity
from attnc.planning.rings import RING
from attnc.planning.serving import serving_abilities

_FUSED_PROJECTIONS = "fused_projections"
_NO_MEMORY_PATTERN: Rule[LoweredModel] = Rule(
    "no_memory_pattern",
    "shapes change on every step, so ORT is told not to plan memory for each",
    lambda _, m: replace(m, session_options={**m.session_options, "enable_mem_pattern": False}),
)
_LEAN_STEP: Rule[LoweredModel] = Rule(
    "lean_step",
    "a step of one token finds its place in two launches, and leaves the checks to longer steps",
    lambda _, m: replace(m, step=replace(m.step, lean=True)),
    phase="decode",
    obstacles=lambda request, m: [
        request.no_branches,
        (request.io == "explicit", "the inputs give the place already"),
        (any(g.update == "append" for g in m.groups), "the internal cache grows"),
    ],
)
RULES = (
    HOST_EMBEDDING,
    LAST_QUERY,
    FUSED_EXPERTS,
    FP4_EXPERTS,
    WEIGHT_ONLY_GEMM,
    FUSED_CONVOLUTION,
    _NO_MEMORY_PATTERN,
    _LEAN_STEP,
    NARROW_NORMS,
    JOINT_NORMS,
    SKIP_NORMS,
    FUSED_CLIPS,
)
# What `--without` can switch off.
NAMES = (
    _FUSED_PROJECTIONS,
    RING,
    PAIRED_LATENTS,
    TOP_BRANCH,
    LENGTH_CHECK,
    LONG_PROMPTS,
    *(r.name for r in RULES),
    *(r.name for r in attention.RULES),
)


def make_plan(spec: Spec, options: Options, layout: BrowserLayout | None = None) -> Plan:
    """Plan a loaded spec. Of the options, `io`, `logits`, `scales` and `without` are unread."""
    capacity, capacity_warnings = settle_capacity(spec)
    io = choose("io", options.get("io") or spec.target.io, IOS)
    request = Request(spec, spec.target, capacity, io, _switched_off(options.get("without") or ()))
    logits, logits_warnings = settle_logits(request, options.get("logits"))
    request, caches, cache_warnings = plan_caches(request)

    groups = tuple(attention.lower_attention(request, cache) for cache in caches)
    abilities = limits.abilities(request, groups) | serving_abilities(request, groups, logits)
    step = plan_step(request, logits, engine=abilities["engine"] is None)
    lowered = _lower_model(request, groups, logits, step)
    lowered = layout.fit(lowered) if layout else lowered
    phases, top_branch = plan_phases(request, lowered)
    lowered, phases = plan_long_prompts(request, lowered, phases, browser=layout is not None)

    states = settle_states(request, groups)
    length, length_check = plan_length(request, states)
    largest = step_limits(request, lowered)
    from_recurrences = recurrence_capabilities(request)
    from_genai, genai_warnings = genai_needs(request, groups, logits)
    abilities |= scoring_ability(request, lowered.storage, logits)
    abilities["graph_capture"] = (
        abilities["graph_capture"] or capture_obstacle(lowered) or against_capture(spec.model)
    )
    warnings = [*spec.warnings, *capacity_warnings, *logits_warnings, *cache_warnings]
    warnings += [*genai_warnings, *limits.check_capture(request, abilities)]
    warnings += [*expert_warnings(lowered), *(layout.warnings(lowered) if layout else ())]
    relies_on = {
        *lowered.relies_on,
        *from_genai,
        *length.relies_on,
        *from_recurrences,
        *(n for g in groups for n in g.relies_on),
    }
    return Plan(
        spec=spec,
        target=replace(request.target, contrib=request.contrib),
        capacity=capacity,
        io=io,
        logits=logits,
        groups=groups,
        phases=phases,
        step=lowered.step,
        states=states,
        length=length,
        instructions=lowered.instructions,
        decisions=(*lowered.decisions, top_branch, length_check),
        storage=lowered.storage,
        session_options=lowered.session_options,
        relies_on=tuple(sorted(relies_on)),
        abilities=abilities,
        step_limits=largest,
        limits=(
            *limits.known_limits(request, groups, length),
            *expert_limits(lowered),
            *(() if length.on else tower_limits(request)),
            *largest.described(capacity),
            *(layout.limits(lowered) if layout else ()),
        ),
        warnings=tuple(warnings),
        scales_file=scales_file(spec.path, options.get("scales")),
    )


def _lower_model(
    request: Request, groups: Sequence[GroupPlan], logits: Logits, step: StepPlan
) -> LoweredModel:
    model, backend = request.spec.model, request.backend
    unused = f"it is not known to help on {backend.label}"
    fused = decide(
        request,
        _FUSED_PROJECTIONS,
        "linears that share an input are one product, where that saves work",
        (_FUSED_PROJECTIONS not in backend.rules, unused),
    )
    storage = plan_storage(model, with_accurate_head(request), fuse=fused.on)
    lowered = LoweredModel(
        model=model,
        logits=logits,
        groups=tuple(groups),
        storage=storage,
        step=step,
        # Left to itself, ORT would widen every expert's weights on every step.
        instructions=instructions_of(
            model, request.target.dtype, wide_experts=backend.quantised_in_f32
        ),
        session_options=backend.genai_options(capture=request.needs("graph_capture")),
        decisions=(fused,),
        relies_on=storage.relies_on,
    )
    lowered = lower_towers(request, lowered)
    lowered = pack_attention(request, apply_rules(request, RULES, slice_last_token(lowered)))
    others = (
        Decision(r.name, False, unused)
        for r in RULES
        if r.name not in backend.rules and r.match(lowered)
    )
    return replace(lowered, decisions=(*lowered.decisions, *others))


def _switched_off(names: Iterable[str]) -> frozenset[str]:
    spelt = [name.strip().replace("-", "_") for item in names for name in item.split(",")]
    for name in spelt:
        if name not in NAMES:
            hint = did_you_mean(name, NAMES) or f"write one of {', '.join(NAMES)}"
            raise error(f"unknown optimisation `{name}`", hint=hint)
    return frozenset(spelt)
