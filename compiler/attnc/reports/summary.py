"""A plan as data and as a short summary."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

from attnc.lowering.attention.assignment import Parts
from attnc.lowering.plan import Decision, GroupPlan, Plan
from attnc.lowering.rules import Phase
from attnc.planning.decisions import NOT_CONTRIB


def as_data(plan: Plan) -> dict[str, Any]:
    """JSON data that depends on the spec's meaning, not on its path or layout."""
    target = plan.target
    return {
        "target": {
            "name": target.name,
            "provider": target.provider,
            "ort": str(target.ort),
            "genai": str(target.genai),
            "opset": target.opset,
            "dtype": target.dtype,
            "quant": target.quant,
            "contrib": target.contrib,
            "cache_dtype": target.cache_dtype,
        },
        "features": dict(plan.spec.features),
        "capacity": plan.capacity,
        "io": plan.io,
        "logits": plan.logits,
        "cache_bytes": sum(plan.cache_bytes(planned) for planned in plan.groups),
        "state_bytes": plan.state_bytes,
        "weight_bytes": plan.storage.bytes,
        "groups": [_group_data(plan, planned) for planned in plan.groups],
        "decisions": _decision_data(plan.decisions),
        "abilities": {
            need: {"available": why is None, "reason": why} for need, why in plan.abilities.items()
        },
        "relies_on": list(plan.relies_on),
        "limits": list(plan.limits),
        "warnings": [warning.message for warning in plan.warnings],
    }


def summary(plan: Plan) -> str:
    lines = [heading(plan)]
    width = max((len(planned.group.name) for planned in plan.groups), default=0)
    for planned in plan.groups:
        lines.append(
            f"  {planned.group.name:<{width}}  {counted(len(planned.layers), 'layer')}, "
            f"{planned.form}, {buffer(planned)}, {size(plan.cache_bytes(planned))}"
        )
        if plan.backend.separate_device:
            for layers, predicted in plan.kernels(planned):
                kernels = ", ".join(f"{phase} {p.kernel}" for phase, p in predicted.items())
                lines.append(f"  {'':<{width}}  predicted{among(planned, layers)}: {kernels}")
        lines += [f"  {'':<{width}}  {text}" for text in workarounds(planned)]
    return "\n".join([*lines, *_totals(plan)])


def size(count: int) -> str:
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count >= scale:
            return f"{count / scale:.{2 if unit == 'GiB' else 1}f} {unit}"
    return f"{count} B"


def _group_data(plan: Plan, planned: GroupPlan) -> dict[str, Any]:
    group, facts = planned.group, planned.facts
    return {
        "name": group.name,
        "layers": [layer.index for layer in planned.layers],
        "borrowers": [layer.index for layer in planned.layers if layer.lender is not None],
        "heads": group.heads,
        "kv_heads": group.kv_heads,
        "head_dim": group.head_dim,
        "mask": {"causal": facts.causal, "reach": facts.reach, "looks_ahead": facts.looks_ahead},
        "form": planned.form,
        "reason": planned.reason,
        "rejected": dict(planned.rejected),
        "slots": planned.slots,
        "cache_bytes": plan.cache_bytes(planned),
        "decisions": _decision_data(planned.decisions),
        "workarounds": [asdict(workaround) for workaround in planned.workarounds],
        "kernels": {phase: asdict(p) for phase, p in plan.kernels(planned)[0].predicted.items()},
        "parts": _parts_data(plan, planned),
    }


def _parts_data(plan: Plan, planned: GroupPlan) -> list[dict[str, Any]]:
    """An entry for each set of layers that are alike."""
    alike: dict[tuple[tuple[Phase, Parts], ...], list[int]] = {}
    for layer in planned.layers:
        phases = plan.phases.layers[layer.index].phases
        alike.setdefault(tuple(phases.items()), []).append(layer.index)
    return [
        {"layers": layers}
        | {
            phase: {
                "write": parts.write,
                "reads": [{"keys": k.keys, "operator": k.operator} for k in parts.kernels],
                **asdict(parts.predicted),
            }
            for phase, parts in phases
        }
        for phases, layers in alike.items()
    ]


def _decision_data(decisions: Iterable[Decision]) -> dict[str, Any]:
    return {d.name: {"on": d.on, "reason": d.reason} for d in decisions}


def heading(plan: Plan) -> str:
    target = plan.target
    precision = target.dtype if target.quant == "none" else f"{target.dtype} with {target.quant}"
    precision += ", an int8 cache" if target.int8_cache else ""
    driver = f"genai {target.genai}" if plan.io == "genai" else "explicit inputs"
    return (
        f"{plan.spec.path.name}, target {target.name}: {target.provider}, {precision}, "
        f"ORT {target.ort}, opset {target.opset}, {driver}"
    )


def _totals(plan: Plan) -> Iterator[str]:
    cache = sum(plan.cache_bytes(planned) for planned in plan.groups)
    full = sum(plan.cache_bytes(planned, plan.capacity) for planned in plan.groups)
    saving = f" ({size(full)} with full-length buffers)" if cache < full else ""
    yield f"  cache: {size(cache)} for each sequence of {plan.capacity} tokens{saving}"
    if layers := {state.layer for state in plan.model.replaced_states}:
        where = counted(len(layers), "layer")
        yield f"  recurrent state: {size(plan.state_bytes)} for each sequence, in {where}"
    yield f"  weights: {size(plan.storage.bytes)}"
    yield from contrib(plan)
    yield "  " + ", ".join(f"{n}: {'no' if why else 'yes'}" for n, why in plan.abilities.items())


def contrib(plan: Plan) -> Iterator[str]:
    operators = {
        "gqa": "GroupQueryAttention",
        "skip_norm": "SkipSimplifiedLayerNormalization",
        "linear_attention": "LinearAttention",
        "causal_conv": "CausalConvWithState",
        "matmul_nbits": "MatMulNBits",
        "integer_product": "MatMulIntegerToFloat",
        "moe": "MoE",
        "qmoe": "QMoE",
        "gather_quantized": "GatherBlockQuantized",
    }
    if used := [op for name, op in operators.items() if name in plan.relies_on]:
        yield f"  contrib operators: {', '.join(used)}"
    decisions = (*(d for planned in plan.groups for d in planned.decisions), *plan.decisions)
    if forgone := dict.fromkeys(d.name for d in decisions if d.reason == NOT_CONTRIB):
        yield f"  --contrib would be faster here, with {', '.join(forgone)}"


def workarounds(planned: GroupPlan) -> Iterator[str]:
    for workaround in planned.workarounds:
        until = (
            f"until ORT {workaround.retired_in}" if workaround.retired_in else "on every release"
        )
        yield f"workaround for `{workaround.capability}`, {until}: {workaround.description}"


def buffer(planned: GroupPlan) -> str:
    if planned.form == "internal":
        return f"grows to {planned.slots} slots"
    return f"{'ring of ' if planned.uses('ring') else ''}{planned.slots} slots"


def among(planned: GroupPlan, layers: Sequence[int]) -> str:
    """Names the layers, unless they are all of the group's."""
    return "" if len(layers) == len(planned.layers) else f" in layers {ranges(layers)}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def ranges(indices: Sequence[int]) -> str:
    present = set(indices)
    starts = [i for i in indices if i - 1 not in present]
    ends = [i for i in indices if i + 1 not in present]
    return ", ".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(starts, ends, strict=True))
