"""From a checked spec to a plan."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from attnc.diagnostics import AttncError, Diagnostic, error, raise_together, warning
from attnc.ir.attention import Group
from attnc.ir.model import Spec
from attnc.ir.proofs import MaskFacts
from attnc.options import IOS, Need, Options, choose
from attnc.planning import limits, tuning
from attnc.planning.forms import Choice, choose_forms, gqa_counts_pads, gqa_takes_bias, needed
from attnc.planning.genai import genai_needs, settle_logits
from attnc.planning.kernels import expected_kernels
from attnc.planning.plan import Decision, GroupPlan, Plan
from attnc.planning.request import Request, settle_capacity
from attnc.planning.storage import plan_storage
from attnc.planning.workarounds import work_around


def make_plan(spec: Spec, options: Options) -> Plan:
    """Plan a loaded spec. Of the options, only `io`, `logits` and `without` are still unread."""
    capacity, capacity_warnings = settle_capacity(spec)
    io = choose("io", options.get("io") or "genai", IOS)
    without = tuning.switched_off(options.get("without") or ())
    request = Request(spec, spec.target, capacity, io, without)
    logits, logits_warnings = settle_logits(request, options.get("logits"))

    facts = _prove_all(request)
    choices = choose_forms(request, facts)
    request, device_warnings = _keep_on_device(request, choices)
    rings, slots = tuning.decide_rings(request, facts, {g: c.form for g, c in choices.items()})
    planned = [_plan_group(request, g, facts[g], choices[g], rings[g], slots) for g in facts]
    groups = tuple(group for group, _ in planned)

    last_query = tuning.decide(
        request,
        "last_query",
        (logits == "all", "every token's logits are asked for"),
        (groups[0].form in ("internal", "gqa"), "this form's operator also writes the cache"),
        (request.cuda, "it would add a second kernel path on CUDA"),
    )
    fused = tuning.decide(request, "fused_projections")
    on_cuda = (request.cuda, "it is not known to help on CUDA")
    on_cpu = [tuning.decide(request, n, on_cuda) for n in ("fused_residuals", "no_memory_pattern")]
    storage = plan_storage(spec.model, request.target, fuse=fused.on)
    from_genai, genai_warnings = genai_needs(request, groups, logits)
    abilities = limits.abilities(request, groups)
    warnings = [*spec.warnings, *capacity_warnings, *logits_warnings, *device_warnings]
    warnings += [*_blind(groups), *genai_warnings, *_check_capture(request, abilities)]
    relies_on = {*storage.relies_on, *from_genai, *(n for _, names in planned for n in names)}
    return Plan(
        spec=spec,
        target=request.target,
        capacity=capacity,
        io=io,
        logits=logits,
        groups=groups,
        decisions=(fused, last_query, *on_cpu),
        storage=storage,
        relies_on=tuple(sorted(relies_on)),
        abilities=abilities,
        limits=tuple(limits.known_limits(request, groups)),
        warnings=tuple(warnings),
    )


def _prove_all(request: Request) -> dict[Group, MaskFacts]:
    facts, errors = {}, []
    for group in request.spec.model.groups:
        try:
            facts[group] = request.prove(group)
        except AttncError as failure:
            errors.append(failure)
    raise_together(errors)
    return facts


def _blind(groups: Sequence[GroupPlan]) -> Iterator[Diagnostic]:
    for planned in groups:
        if planned.facts.hides_all:
            hint = "a window counts the query's own key; leave it out for none"
            yield warning("this mask hides every key", planned.group.at("mask"), hint)


def _plan_group(
    request: Request, group: Group, facts: MaskFacts, choice: Choice, ring: Decision, slots: int
) -> tuple[GroupPlan, list[str]]:
    """The group's plan, and the capabilities that it relies on."""
    form = choice.form
    workarounds, relied_on = work_around(request.target, group, facts, form)
    plain = any(workaround.name == "plain_attention" for workaround in workarounds)
    tuned = tuning.tune_group(request, group, facts, form, slots if ring.on else None, plain)
    decisions = (ring, *tuned)
    used = {d.name for d in decisions if d.on} | {w.name for w in workarounds}
    layers = tuple(layer for layer in request.spec.model.layers if layer.group is group)

    relied_on += needed(request, group, facts, form)
    relied_on += ["causal_nonpad"] if "causal_tiles" in used else []
    if form == "gqa" and ring.on:
        biased = ["gqa_window_cache_bias"] if gqa_takes_bias(group, facts) else []
        relied_on += ["gqa_window_cache", *biased]
    if form == "gqa" and gqa_counts_pads(request.target, group, facts):
        relied_on.append("gqa_padded_steps")
    planned = GroupPlan(
        group=group,
        layers=layers,
        facts=facts,
        form=form,
        reason=choice.reason,
        rejected=choice.rejected,
        slots=slots if ring.on else request.capacity,
        decisions=decisions,
        workarounds=workarounds,
        kernels=expected_kernels(request.target, group, form, used, gqa_takes_bias(group, facts)),
    )
    return planned, relied_on


def _keep_on_device(
    request: Request, choices: Mapping[Group, Choice]
) -> tuple[Request, list[Diagnostic]]:
    """Step down an opset where that keeps common operators on the GPU, or else warn."""
    target = request.target
    if not request.cuda:
        return request, []
    older = replace(target, opset=target.opset - 1)
    needs_newer = any(choice.form in ("external", "maskless") for choice in choices.values())
    if not (target.supports("device_ops") or target.opset_stated or needs_newer):
        target = older if older.supports("device_ops") else target
    lacking = [name for name in ("device_ops", "device_small_ops") if not target.supports(name)]
    messages = [f"parts of this graph will run on the CPU: {target.lack(n)}" for n in lacking[:1]]
    span = request.spec.spans.get("ort")
    return replace(request, target=target), [warning(message, span) for message in messages]


def _check_capture(request: Request, abilities: Mapping[Need, str | None]) -> list[Diagnostic]:
    obstacle, span = abilities["graph_capture"], request.spec.spans.get("needs")
    if not obstacle or not request.needs("graph_capture"):
        return []
    if request.cuda:
        raise error(f"the spec needs `graph_capture`, but {obstacle}", span)
    return [
        warning(
            "`graph_capture` keeps If and Loop out of this CPU graph, which makes it slower",
            span,
            "write `needs = if supports(graph_capture) then [graph_capture] else []`",
        )
    ]
