"""What a lock keeps of one target's plan: the decisions, without the prose that explains them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any

from attnc.emission import graphs
from attnc.emission.graph import Graph
from attnc.ir.canonical import mathematics
from attnc.ir.model import Checkpoint, Model
from attnc.lowering.plan import Decision, GroupPlan, Plan
from attnc.reports.summary import as_data, ranges

Record = dict[str, Any]


def record(plan: Plan) -> Record:
    target = plan.target
    checkpoint = plan.model.checkpoint
    ort, genai = target.oldest_for(plan.relies_on)
    return {
        **{field: value for field, value in as_data(plan)["target"].items() if field != "name"},
        "quant_overrides": dict(target.quant_overrides),
        "weights": checkpoint.location if checkpoint else None,
        "revision": checkpoint.revision if checkpoint else None,
        **_adapters(plan.model),
        "mathematics": mathematics(plan.model),
        "requires": {"ort": ort, "genai": genai},
        "features": dict(sorted(plan.spec.features.items())),
        "abilities": {need: why is None for need, why in plan.abilities.items()},
        "capacity": plan.capacity,
        "logits": plan.logits,
        "cache_bytes": sum(plan.cache_bytes(planned) for planned in plan.groups),
        "weight_bytes": plan.storage.bytes,
        "optimisations": _chosen(plan.decisions),
        "attention": {planned.group.name: _group(plan, planned) for planned in plan.groups},
        "graphs": {name: _graph(graph) for name, graph in graphs.build(plan).items()},
    }


def place(source: Checkpoint) -> str:
    return "@".join(filter(None, (source.location, source.revision)))


def _adapters(model: Model) -> Record:
    merged = {"adapter": place(model.adapter)} if model.adapter else {}
    switchable = {name: place(source) for name, source in model.switchable}
    return merged | ({"switchable_adapters": switchable} if switchable else {})


def _group(plan: Plan, planned: GroupPlan) -> Record:
    return {
        "layers": ranges([layer.index for layer in planned.layers]),
        "form": planned.form,
        "slots": planned.slots,
        "cache_bytes": plan.cache_bytes(planned),
        "kernels": _kernels(plan, planned),
        "optimisations": _chosen(planned.decisions),
        "workarounds": {
            w.capability: w.name + (f" until ORT {w.retired_in}" if w.retired_in else "")
            for w in planned.workarounds
        },
    }


def _kernels(plan: Plan, planned: GroupPlan) -> dict[str, str]:
    """Those of the group's first layer, and then of any layers that differ."""
    first, *others = plan.kernels(planned)
    return {phase: expected.kernel for phase, expected in first.predicted.items()} | {
        f"{phase} in layers {ranges(alike.layers)}": expected.kernel
        for alike in others
        for phase, expected in alike.predicted.items()
        if expected.kernel != first.predicted[phase].kernel
    }


def _chosen(decisions: Iterable[Decision]) -> list[str]:
    return sorted(decision.name for decision in decisions if decision.on)


def _graph(graph: Graph) -> Record:
    counts = Counter(node.op for node in graph.all_nodes())
    return {"nodes": counts.total(), "operators": dict(sorted(counts.items()))}
