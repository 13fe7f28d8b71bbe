"""The most memory that a step holds at once, found by running the graph's record on shapes."""

from __future__ import annotations

import itertools
from collections import ChainMap, Counter
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from attnc.backends.memory import Operation
from attnc.diagnostics import error
from attnc.emission.graph import Graph, Node, Value
from attnc.ir import masks
from attnc.lowering.plan import Plan
from attnc.reports.arena import Arena, Chunk
from attnc.reports.inference import Inference, Tensor, UnknownShapeError

BLOCK_TOKENS = 280  # an image of the usual size

_VIEWS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")
_IN_PLACE = {"TensorScatter": (0,), "GroupQueryAttention": (1, 2)}  # outputs that are caches


def step_memory(plan: Plan, decoder: Graph, length: int) -> tuple[int, int]:
    """The most bytes in use beside the weights and the caches, and what ORT reserves for them.

    That is for a first step and then a last one, at a batch of 1 with room for the whole capacity.
    Each has one block if a mask has blocks.
    """
    limits = plan.step_limits
    if length > (longest := limits.longest(plan.capacity)):
        hint = "send a longer prompt in several steps"
        if length > plan.capacity:
            hint = f"raise the capacity with `--capacity {length}`"
        raise error(f"this model takes at most {longest} tokens in a step, not {length}", hint=hint)
    ends = plan.capacity, limits.keys, limits.pairs and limits.pairs // length
    pasts = {0, min(filter(None, ends)) - length}
    run = _Run(plan)
    for past in sorted(pasts):
        run.step(decoder, _inputs(plan, decoder, past, length))
    return run.peak, run.arena.reserved + run.bound


def _inputs(plan: Plan, decoder: Graph, past: int, length: int) -> dict[Value, Tensor]:
    runs = [blocks for blocks in plan.model.blocks if isinstance(blocks, masks.Runs)]
    in_runs = {token for blocks in runs for token in blocks.tokens}
    ids = np.full((1, length), next(token for token in itertools.count() if token not in in_runs))
    if runs:
        ids[0, 1:-1][:BLOCK_TOKENS] = runs[0].tokens[0]
    axes = (3,) if plan.model.spatial else ()
    known = {
        "input_ids": ids,
        "attention_mask": np.ones((1, past + length), np.int64),
        "position_ids": np.broadcast_to(past + np.arange(length), (*axes, 1, length)),
        "write_indices": np.array([past]),
        "nonpad_kv_seqlen": np.array([past + length]),
    }
    shapes = {
        s.name: (1, s.shape[0], past, s.shape[2]) if s.update == "append" else (1, *s.shape)
        for s in (*plan.states, *plan.length.states)
    }
    # With zeros in its own states, the graph takes the branch of a step that follows the last.
    blank = {s.name: np.zeros(shapes[s.name]) for s in plan.length.states}
    tensors = {}
    for value in decoder.inputs:
        assert value.element and value.shape
        shape = shapes.get(value.name, (1, length, *(n for n in value.shape if isinstance(n, int))))
        given = known.get(value.name)
        tensors[value] = Tensor(shape, value.element) if given is None else Tensor.of(given)
        if value.name in blank:
            tensors[value] = Tensor.of(blank[value.name], value.element)
    return tensors


@dataclass(eq=False)
class _Buffer:
    """A `bound` one is the caller's, and lies outside the arena. So does one that is `loaded`."""

    bytes: int
    bound: bool = False
    loaded: bool = False
    on_stream: bool = True
    holders: int = 0
    chunk: Chunk | None = None


@dataclass(frozen=True)
class _Held:
    tensor: Tensor
    buffer: _Buffer


class _Run:
    """Like ORT, it frees a tensor once its last reader has run, and keeps one that has none."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._states = {state.name for state in plan.states}
        self._replaced = {state.output for state in plan.states if state.update == "replace"}
        self._results: dict[Value, str] = {}
        self._inference = Inference(plan.target.opset)
        self.arena = Arena()
        self._live = self._bound = self.peak = self.bound = 0

    def step(self, graph: Graph, inputs: Mapping[Value, Tensor]) -> None:
        given = {
            value: self._hold(_Held(x, _Buffer(0 if value.name in self._states else x.bytes, True)))
            for value, x in inputs.items()
        }
        self._results |= {value: value.name for value in graph.outputs}
        for held in (*self._graph(graph, given), *given.values()):
            self._release(held)
        self.arena.end_run()

    def _graph(self, graph: Graph, outer: Mapping[Value, _Held]) -> list[_Held]:
        """Its outputs, which the caller must let go."""
        own: dict[Value, _Held] = {}
        self._results |= {value: output.name for value, output in graph.declared}
        for constant in graph.inline:
            assert constant.value.element
            own[constant.value] = _Held(
                Tensor.of(constant.data, constant.value.element), _Buffer(0, loaded=True)
            )
        for value in graph.stored:
            assert value.element
            sizes = tuple(n for n in value.shape or () if isinstance(n, int))
            own[value] = _Held(Tensor(sizes, value.element), _Buffer(0, loaded=True))
        made, scope = set(), ChainMap(own, dict(outer))
        nodes = [*_without_repeats(graph)]
        reads = {id(node): list(dict.fromkeys(_read_by(node))) for node in nodes}
        readers = Counter([*(x for each in reads.values() for x in each), *graph.outputs])
        unwritten = set(filter(None, _fused_away(graph)))
        for node in _in_running_order(nodes, reads):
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
        inputs = [each.tensor if each else None for each in held]
        assert held[0]
        try:
            if node.op == "If":
                results = self._graph(self._branch(node, held[0].tensor), scope)
                return [(v, r) for v, r in zip(node.outputs, results, strict=True) if v]
            if any(isinstance(attribute, Graph) for attribute in node.attributes.values()):
                raise UnknownShapeError
            tensors = self._inference.outputs(node, inputs)
        except UnknownShapeError:
            raise error(
                f"a step's memory cannot be estimated: `{node.name}` depends on the step's data",
                hint="leave out `--step`",
            ) from None
        # What is made of constants alone is made once, as the model loads.
        loaded = all(each.buffer.loaded for each in held if each)
        outputs = []
        for index, (value, tensor) in enumerate(zip(node.outputs, tensors, strict=True)):
            if value is None:
                continue
            result = self._results.get(value)
            free = loaded or result in self._replaced or index in _IN_PLACE.get(node.op, ())
            shared = node.op in _VIEWS or value in unwritten
            own = _Buffer(0 if free else tensor.bytes, bool(result), loaded)
            buffer = held[0].buffer if shared else own
            outputs.append((value, self._hold(_Held(tensor, buffer))))
        operation = Operation(node.op, node.attributes, inputs, len(node.outputs))
        sizes, tuning = self._plan.backend.scratch(self._plan.target, operation)
        for buffers in [_Buffer(tuning, on_stream=False)], map(_Buffer, sizes):
            for scratch in [self._hold(_Held(held[0].tensor, buffer)) for buffer in buffers]:
                self._release(scratch)
        return outputs

    def _branch(self, node: Node, condition: Tensor) -> Graph:
        if condition.data is None:
            raise UnknownShapeError
        branch: Graph = node.attributes["then_branch" if condition.data.any() else "else_branch"]
        return branch

    def _hold(self, held: _Held) -> _Held:
        buffer = held.buffer
        buffer.holders += 1
        if buffer.holders == 1 and buffer.bytes:
            self._live += buffer.bytes
            self._bound += buffer.bytes * buffer.bound
            self.peak, self.bound = max(self.peak, self._live), max(self.bound, self._bound)
            if not buffer.bound:
                buffer.chunk = self.arena.allocate(buffer.bytes, on_stream=buffer.on_stream)
        return held

    def _release(self, held: _Held) -> None:
        buffer = held.buffer
        buffer.holders -= 1
        if not buffer.holders:
            self._live -= buffer.bytes
            self._bound -= buffer.bytes * buffer.bound
            if buffer.chunk:
                self.arena.release(buffer.chunk)


def _without_repeats(graph: Graph) -> Iterator[Node]:
    """ORT computes once what two nodes compute alike, so the second only passes that on."""
    firsts: dict[Hashable, Value | None] = {}
    same: dict[Value | None, Value | None] = {}
    for node in graph.nodes:
        if len(node.outputs) == 1 and node.op != "If" and node.outputs[0] not in graph.outputs:
            key = (node.op, repr(node.attributes), *(same.get(x, x) for x in node.inputs))
            if (first := firsts.setdefault(key, node.outputs[0])) is not node.outputs[0]:
                same[node.outputs[0]] = first
                node = Node(node.name, "Identity", "", (first,), node.outputs, {})
        yield node


def _fused_away(graph: Graph) -> Iterator[Value | None]:
    """Values that ORT never writes: it fuses x * sigmoid(x), and its product with a known shape.

    Gelu writes over an input whose shape is known.
    """
    sigmoids = {node.outputs[0]: node.inputs[0] for node in graph.nodes if node.op == "Sigmoid"}
    for node in graph.nodes:
        if node.op == "Gelu" and (x := node.inputs[0]) and x.shape:
            yield node.outputs[0]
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


def _in_running_order(nodes: list[Node], reads: Mapping[int, list[Value]]) -> Iterator[Node]:
    """ORT goes depth first from the results, and takes a node's latest input first."""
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
