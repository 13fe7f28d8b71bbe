"""The memory that a model's weights and caches take once it is loaded."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass

from attnc.diagnostics import error
from attnc.emission import graphs, names
from attnc.emission.graph import ELEMENTS, Element, Graph, Value, element_bytes
from attnc.emission.media import vision_graph
from attnc.ir.state import State
from attnc.lowering.embedding import HOST_EMBEDDING
from attnc.lowering.plan import Plan
from attnc.reports.towers import bytes_per_token


def loaded_bytes(graph: Graph) -> int:
    """Each name for a stored weight is loaded apart, and so is each cast of one."""
    forms: dict[Value, set[Element | None]] = defaultdict(set)
    for node in graph.all_nodes():
        for value in filter(None, node.inputs):
            forms[value].add(
                ELEMENTS[node.attributes["to"]] if node.op == "Cast" else value.element
            )
    return sum(
        math.prod(size for size in value.shape or () if isinstance(size, int)) * element_bytes(form)
        for value in graph.stored
        for form in filter(None, forms[value])
    )


@dataclass(frozen=True)
class TowerMemory:
    weights: int
    per_token: int


@dataclass(frozen=True)
class Footprint:
    """Bytes where the model runs, for one sequence. `host_weights` lie beside a separate device.

    `peak` is what a step of `step` tokens needs on top of the rest, if one was asked about.
    `reserved` is what ORT takes from the device to serve that step, and so decides whether it fits.
    `tower` is an image tower's share of the weights, and what it needs for each token of an image.
    """

    weights: int
    host_weights: int
    caches: int
    step: int | None
    peak: int | None
    reserved: int | None
    tower: TowerMemory | None = None


def footprint(plan: Plan, step: int | None) -> Footprint:
    caches = sum(
        math.prod(s.shape) * element_bytes(s.dtype or "") * _copies(s) for s in plan.states
    )
    if not plan.backend.separate_device:
        if step is not None:
            raise error(
                f"`--step` estimates a GPU's memory, and the target is the {plan.backend.label}",
                hint="choose a GPU target, or measure the peak here with `attnc bench`",
            )
        return Footprint(plan.storage.bytes, 0, caches, None, None, None, _tower(plan))
    built, peak, reserved = graphs.build(plan), None, None
    loaded = {name: loaded_bytes(graph) for name, graph in built.items()}
    on_host = loaded.pop(names.EMBEDDING) if plan.uses(HOST_EMBEDDING.name) else 0
    if step is not None:
        from attnc.reports.peak import step_memory  # ONNX is slow to import

        peak, reserved = step_memory(plan, built[names.DECODER], step)
    return Footprint(sum(loaded.values()), on_host, caches, step, peak, reserved, _tower(plan))


def _tower(plan: Plan) -> TowerMemory | None:
    media = plan.model.media
    if not (media and media.image.mixes_patches):
        return None
    return TowerMemory(loaded_bytes(vision_graph(plan, media.image)), bytes_per_token(plan))


def _copies(state: State) -> int:
    """A state that is replaced has a second buffer to be written into."""
    return 2 if state.update == "replace" else 1
