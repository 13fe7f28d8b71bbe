"""The text of `attnc explain`: first what a user decides on, and the reasons on request."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import get_args

from attnc.backends.kernels import Prediction
from attnc.ir.picture import picture
from attnc.lowering.limits import Usual
from attnc.lowering.plan import Decision, GroupPlan, Plan
from attnc.lowering.rules import Phase
from attnc.reports.footprint import Footprint
from attnc.reports.summary import (
    among,
    buffer,
    contrib,
    counted,
    heading,
    ranges,
    size,
    workarounds,
)


def explanation(plan: Plan, memory: Footprint, *, verbose: bool) -> str:
    features = (f"  feature {n}: {'on' if on else 'off'}" for n, on in plan.spec.features.items())
    sections = [
        [heading(plan), *_other_targets(plan), *contrib(plan), *features],
        *(_group(plan, planned) for planned in plan.groups),
        *([_recurrent(plan)] if plan.model.replaced_states else []),
        _memory(plan, memory),
        _abilities(plan),
        *(_mask(plan, planned) for planned in plan.groups if _is_worth_drawing(planned)),
    ]
    if limits := [limit for limit in plan.limits if not isinstance(limit, Usual)]:
        sections.append(["known limits", *(f"  - {limit}" for limit in limits)])
    if verbose:
        sections.append(["optimisations", *_decisions(plan.decisions)])
        sections += [_reasons(planned) for planned in plan.groups]
    else:
        sections.append(["`--verbose` adds each optimisation, and why the other forms lost."])
    return "\n\n".join("\n".join(section) for section in sections)


def _other_targets(plan: Plan) -> Iterator[str]:
    if others := [name for name in plan.spec.target_names if name != plan.target.name]:
        yield f"  other targets, for `--target`: {', '.join(others)}"


def _group(plan: Plan, planned: GroupPlan) -> Iterator[str]:
    group = planned.group
    yield (
        f"attention {group.name}: {counted(group.heads, 'head')} over "
        f"{counted(group.kv_heads, 'KV head')} of {group.head_dim}"
    )
    yield f"  layers: {ranges([layer.index for layer in planned.layers])}"
    if borrowers := [layer.index for layer in planned.layers if layer.lender is not None]:
        yield f"  borrowing a cache: {ranges(borrowers)}"
    yield f"  form: {planned.form} ({planned.reason})"
    yield f"  cache: {buffer(planned)}, {size(plan.cache_bytes(planned))}"
    label = "predicted " if plan.backend.separate_device else ""
    for phase in get_args(Phase):
        layers: dict[Prediction, list[int]] = defaultdict(list)
        for alike in plan.kernels(planned):
            layers[alike.predicted[phase]] += alike.layers
        for expected, indices in layers.items():
            where = among(planned, sorted(indices))
            yield f"  {label}{phase} kernel{where}: {expected.kernel} ({expected.reason})"
    yield from (f"  {text}" for text in workarounds(planned))


def _recurrent(plan: Plan) -> Iterator[str]:
    yield f"recurrent state: {size(plan.state_bytes)} for each sequence, of any length"
    layers = defaultdict(list)
    for state in plan.model.replaced_states:
        layers[state.part, state.shape].append(state.layer)
    for (part, shape), indices in layers.items():
        yield f"  {part} {list(shape)} in layers {ranges(indices)}"


def _memory(plan: Plan, memory: Footprint) -> Iterator[str]:
    on_device = plan.backend.separate_device
    yield f"memory{' on the GPU' * on_device}, for one sequence of {plan.capacity} tokens"
    beside = f", and {size(memory.host_weights)} in host memory" if memory.host_weights else ""
    yield f"  weights: {size(memory.weights)}{beside}"
    yield f"  caches: {size(memory.caches)}"
    if tower := memory.tower:
        each = f"about {size(tower.per_token)} for each token of the image that it encodes"
        yield f"  image tower: {size(tower.weights)} of the weights, and {each}"
    if memory.peak is not None and memory.reserved is not None:
        yield f"  peak of a step of {counted(memory.step or 0, 'token')}: {size(memory.peak)}"
        yield f"  what ORT's arena reserves for that step: {size(memory.reserved)}"
        total = size(memory.weights + memory.caches + memory.reserved)
        yield f"  total: {total}, and the GPU's driver takes some more"
    elif on_device:
        yield "  `--step N` adds the peak of a step of N tokens, such as your longest prompt."


def _abilities(plan: Plan) -> Iterator[str]:
    yield "what will not work"
    lacking = [f"  {need}: {why}" for need, why in plan.abilities.items() if why]
    if (longest := plan.step_limits.longest(plan.capacity)) < plan.capacity:
        lacking.append(f"  a step of more than {longest} tokens")
    yield from lacking or ["  nothing that a spec can list in `needs`"]


def _is_worth_drawing(planned: GroupPlan) -> bool:
    return not planned.facts.causal or planned.group.bias is not None


def _mask(plan: Plan, planned: GroupPlan) -> Iterator[str]:
    group, facts = planned.group, planned.facts
    kind = "causal" if facts.causal else f"reaches back {counted(facts.reach, 'key')}"
    ahead = ", looks ahead inside blocks" if facts.looks_ahead else ""
    yield f"mask of {group.name}: {kind}{ahead}{', with a bias' if group.bias else ''}"
    yield from (f"  {line}" for line in picture(group.mask, facts.reach, plan.capacity))


def _reasons(planned: GroupPlan) -> Iterator[str]:
    yield f"choices for {planned.group.name}"
    for form, why in planned.rejected.items():
        if why not in planned.reason:
            yield f"  not {form}: {why}"
    yield from _decisions(planned.decisions)


def _decisions(decisions: Iterable[Decision]) -> Iterator[str]:
    return (f"  {'on ' if d.on else 'off'} {d.name}: {d.reason}" for d in decisions)
