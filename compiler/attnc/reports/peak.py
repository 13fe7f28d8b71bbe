"""The most memory that a step holds at once, found by running the graph's record on shapes."""

from __future__ import annotations

import itertools
from collections import ChainMap, Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from attnc.backends.memory import Operation
from attnc.diagnostics import error
from attnc.emission.graph import Graph, Node, Value
from attnc.ir import masks
from attnc.lowering.plan import Plan
from attnc.reports.shapes import Sketch, UnknownShapeError, infer

BLOCK_TOKENS = 280  # an image of the usual size

_VIEWS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")
_IN_PLACE = {"TensorScatter": (0,), "GroupQueryAttention": (1, 2)}  # outputs that are caches


def step_peak(plan: Plan, decoder: Graph, length: int) -> int:
    """Bytes beside the weights and the caches, with room for the whole capacity, at a batch of 1.

    It is the larger of a first step's and a last step's, each with one block if a mask has blocks.
    """
    limits = plan.step_limits
    if length > (longest := limits.longest(plan.capacity)):
        hint = "send a longer prompt in several steps"
        if length > plan.capacity:
            hint = f"raise the capacity with `--capacity {length}`"
        raise error(f"this model takes at most {longest} tokens in a step, not {length}", hint=hint)
    ends = plan.capacity, limits.keys, limits.pairs and limits.pairs // length
    pasts = {0, min(filter(None, ends)) - length}
    return max(_Run(plan).peak_of(decoder, _inputs(plan, decoder, n, length)) for n in pasts)


def _inputs(plan: Plan, decoder: Graph, past: int, length: int) -> dict[Value, Sketch]:
    runs = [blocks for blocks in plan.model.blocks if isinstance(blocks, masks.Runs)]
    in_runs = {token for blocks in runs for token in blocks.tokens}
    ids = np.full((1, length), next(token for token in itertools.count() if token not in in_runs))
    if runs:
        ids[0, 1:-1][:BLOCK_TOKENS] = runs[0].tokens[0]
    known = {
        "input_ids": ids,
        "attention_mask": np.ones((1, past + length), np.int64),
        "position_ids": past + np.arange(length)[None],
        "write_indices": np.array([past]),
        "nonpad_kv_seqlen": np.array([past + length]),
    }
    shapes = {
        s.name: (1, s.shape[0], past, s.shape[2]) if s.update == "append" else (1, *s.shape)
        for s in plan.states
    }
    sketches = {}
    for value in decoder.inputs:
        assert value.element and value.shape
        shape = shapes.get(value.name, (1, length, *(n for n in value.shape if isinstance(n, int))))
        given = known.get(value.name)
        sketches[value] = Sketch(shape, value.element) if given is None else Sketch.of(given)
    return sketches


@dataclass(eq=False)
class _Buffer:
    bytes: int
    holders: int = 0


@dataclass(frozen=True)
class _Held:
    sketch: Sketch
    buffer: _Buffer


class _Run:
    """Like ORT, it frees a tensor once its last reader has run, and keeps one that has none."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._states = {state.name for state in plan.states}
        self._replaced = {state.output for state in plan.states if state.update == "replace"}
        self._live = self._peak = 0

    def peak_of(self, graph: Graph, inputs: Mapping[Value, Sketch]) -> int:
        given = {
            value: self._hold(_Held(x, _Buffer(0 if value.name in self._states else x.bytes)))
            for value, x in inputs.items()
        }
        self._graph(graph, given)
        return self._peak

    def _graph(self, graph: Graph, outer: Mapping[Value, _Held]) -> list[_Held]:
        """Its outputs, which the caller must let go."""
        own: dict[Value, _Held] = {}
        for constant in graph.inline:
            assert constant.value.element
            own[constant.value] = _Held(
                Sketch.of(constant.data, constant.value.element), _Buffer(0)
            )
        for value in graph.stored:
            assert value.element
            sizes = tuple(n for n in value.shape or () if isinstance(n, int))
            own[value] = _Held(Sketch(sizes, value.element), _Buffer(0))
        made, scope = set(), ChainMap(own, dict(outer))
        reads = {id(node): list(dict.fromkeys(_read_by(node))) for node in graph.nodes}
        readers = Counter([*(x for each in reads.values() for x in each), *graph.outputs])
        unwritten = set(filter(None, _fused_away(graph)))
        for node in _in_running_order(graph, reads):
            for value, held in self._node(node, scope, unwritten):
                own[value] = held
                made.add(value)
            readers.subtract(reads[id(node)])
            for value in reads[id(node)]:
                if value in made and not readers[value]:
                    made.remove(value)
                    self._release(own[value])
        results = [self._hold(scope[value]) for value in graph.outputs]
        for value in made:
            self._release(own[value])
        return results

    def _node(
        self, node: Node, scope: Mapping[Value, _Held], unwritten: set[Value]
    ) -> list[tuple[Value, _Held]]:
        held = [scope[value] if value else None for value in node.inputs]
        inputs = [each.sketch if each else None for each in held]
        assert held[0]
        try:
            if node.op == "If":
                branch = "then_branch" if any(held[0].sketch.numbers) else "else_branch"
                results = self._graph(node.attributes[branch], scope)
                return [(v, r) for v, r in zip(node.outputs, results, strict=True) if v]
            if any(isinstance(attribute, Graph) for attribute in node.attributes.values()):
                raise UnknownShapeError
            sketches = infer(node, inputs)
        except UnknownShapeError:
            raise error(
                f"a step's memory cannot be estimated: `{node.name}` depends on the step's data",
                hint="leave out `--step`",
            ) from None
        # What is made of weights alone is made once, as the model loads.
        loaded = node.op == "Cast" and held[0].sketch.bytes and not held[0].buffer.holders
        outputs = []
        for index, (value, sketch) in enumerate(zip(node.outputs, sketches, strict=True)):
            if value is None:
                continue
            free = loaded or value.name in self._replaced or index in _IN_PLACE.get(node.op, ())
            shared = node.op in _VIEWS or value in unwritten
            buffer = held[0].buffer if shared else _Buffer(0 if free else sketch.bytes)
            outputs.append((value, self._hold(_Held(sketch, buffer))))
        operation = Operation(node.op, node.attributes, inputs, len(node.outputs))
        scratch = self._plan.backend.scratch(self._plan.target, operation)
        self._peak = max(self._peak, self._live + scratch)
        return outputs

    def _hold(self, held: _Held) -> _Held:
        self._live += 0 if held.buffer.holders else held.buffer.bytes
        held.buffer.holders += 1
        return held

    def _release(self, held: _Held) -> None:
        held.buffer.holders -= 1
        self._live -= 0 if held.buffer.holders else held.buffer.bytes


def _fused_away(graph: Graph) -> Iterator[Value | None]:
    """Values that ORT never writes: it fuses x * sigmoid(x), and its product with a known shape."""
    sigmoids = {node.outputs[0]: node.inputs[0] for node in graph.nodes if node.op == "Sigmoid"}
    for node in graph.nodes:
        if node.op == "Mul" and (x := node.inputs[0]) and sigmoids.get(node.inputs[1]) is x:
            yield node.inputs[1]
            if x.shape:
                yield node.outputs[0]


def _read_by(node: Node) -> Iterator[Value]:
    """Its inputs, and what its branches read."""
    yield from filter(None, node.inputs)
    for body in node.attributes.values():
        if isinstance(body, Graph):
            yield from (value for inner in body.nodes for value in _read_by(inner))
            yield from body.outputs


def _in_running_order(graph: Graph, reads: Mapping[int, list[Value]]) -> Iterator[Node]:
    """ORT goes depth first from the results, and takes a node's latest input first."""
    nodes = graph.nodes
    maker = {value: index for index, node in enumerate(nodes) for value in node.outputs}
    sources = [sorted({maker[x] for x in reads[id(node)] if x in maker}) for node in nodes]
    read = {index for each in sources for index in each}
    stack, seen = [(index, False) for index in range(len(nodes)) if index not in read], set()
    while stack:
        index, leaving = stack.pop()
        if leaving:
            yield nodes[index]
        elif index not in seen:
            seen.add(index)
            stack += [(index, True), *((source, False) for source in sources[index])]
