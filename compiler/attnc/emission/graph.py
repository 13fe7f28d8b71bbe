"""A plain record of an ONNX graph, and the builder that writes one.

It imports nothing from ONNX, so `check` and `lock` can count operators without loading it.
`onnx_model` turns the record into onnx-ir.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar, cast

_T = TypeVar("_T")

Element = Literal["f32", "f16", "bf16", "i64", "i32", "int8", "u8", "e8", "bool"]
Shape = tuple[int | str | None, ...]

ONNX_TYPE: dict[Element, int] = {
    "f32": 1,
    "u8": 2,
    "int8": 3,
    "i32": 6,
    "i64": 7,
    "bool": 9,
    "f16": 10,
    "bf16": 16,
    "e8": 24,  # a power of two, in eight bits
}
ELEMENTS = {number: element for element, number in ONNX_TYPE.items()}


def element_bytes(element: str) -> int:
    bits = "".join(filter(str.isdigit, element))
    return int(bits or 8) // 8


@dataclass(eq=False)
class Value:
    """Inputs and outputs of a graph have an element type and a shape. Other values need neither."""

    name: str
    element: Element | None = None
    shape: Shape | None = None


@dataclass(frozen=True)
class Node:
    name: str
    op: str
    domain: str
    inputs: tuple[Value | None, ...]
    outputs: tuple[Value | None, ...]
    attributes: dict[str, Any]


@dataclass(frozen=True)
class Inline:
    """A small constant, kept in the graph's own file: a number or nested lists of numbers."""

    value: Value
    data: Any


@dataclass(eq=False)
class Graph:
    """`stored` are initializers whose bytes lie in the data file, under the same names.

    A program in a branch has `declared` its values for the model's outputs that they become.
    """

    name: str
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    inline: list[Inline] = field(default_factory=list)
    stored: list[Value] = field(default_factory=list)
    declared: list[tuple[Value, Value]] = field(default_factory=list)

    def all_nodes(self) -> Iterator[Node]:
        """Every node, those inside branches and loops included."""
        for node in self.nodes:
            yield node
            for attribute in node.attributes.values():
                if isinstance(attribute, Graph):
                    yield from attribute.all_nodes()

    def prune(self) -> set[Value]:
        """Drop what no output depends on. Returns the values that are still read."""
        live: set[Value] = set(self.outputs)
        kept = []
        for node in reversed(self.nodes):
            if live.intersection(node.outputs):
                kept.append(node)
                live.update(value for value in node.inputs if value)
                for attribute in node.attributes.values():
                    if isinstance(attribute, Graph):
                        live |= attribute.prune()
        self.nodes = kept[::-1]
        self.inline = [constant for constant in self.inline if constant.value in live]
        self.stored = [value for value in self.stored if value in live]
        return live


# An int or a list of ints stands for an int64 constant.
Operand = Value | int | list[int] | None


class Builder:
    """Appends nodes to a graph: `b("Add", x, 1)`. A node's name is the path of its scopes.

    Each branch has its own constants. ORT keeps a constant on one device only, and would
    copy it in every step for a branch that wants it on another.
    """

    def __init__(self, name: str) -> None:
        self.graph = Graph(name)
        self._current = self.graph
        self._path = ""
        self._names: Counter[str] = Counter()
        self._stored: dict[str, Value] = {}
        self._inputs: dict[str, Value] = {}
        # The program that each graph is part of.
        self._programs = {self.graph: self.graph}
        self._constants: dict[tuple[Graph, str], Value] = {}
        self._folded: dict[Hashable, Any] = {}
        self._reshaped: dict[Value, Value] = {}

    @property
    def current(self) -> Graph:
        """The graph, branch or loop body that nodes now go into."""
        return self._current

    def __call__(self, op: str, *inputs: Operand, name: str = "", **attributes: Any) -> Value:
        if op == "Reshape":
            return self._reshape(*inputs, name=name, **attributes)
        return self.several(op, 1, *inputs, name=name, **attributes)[0]

    def several(
        self,
        op: str,
        count: int,
        *inputs: Operand,
        name: str = "",
        domain: str = "",
        skip: Sequence[int] = (),
        least_inputs: int = 0,
        **attributes: Any,
    ) -> list[Value]:
        """Add a node with `count` outputs, less the optional ones at the indices in `skip`.

        Absent inputs at the end are left off, down to `least_inputs`.
        """
        path = self._unique(f"{self._path}/{name or op}")
        outputs = tuple(None if i in skip else Value(f"{path}:{i}") for i in range(count))
        values = [self.const(x) if isinstance(x, int | list) else x for x in inputs]
        while len(values) > least_inputs and values[-1] is None:
            values.pop()
        given = {key: value for key, value in attributes.items() if value is not None}
        self._current.nodes.append(Node(path, op, domain, tuple(values), outputs, given))
        return [output for output in outputs if output]

    def const(self, data: Any, element: Element = "i64") -> Value:
        key, graph = f"{element}{data!r}".replace(" ", ""), self._current
        if (graph, key) not in self._constants:
            value = Value(self._unique(f"/const/{key if len(key) < 40 else element}"), element)
            self._constants[graph, key] = value
            graph.inline.append(Inline(value, data))
        return self._constants[graph, key]

    def stored(self, name: str, element: Element, shape: tuple[int, ...]) -> Value:
        if name not in self._stored:
            self._stored[name] = Value(name, element, shape)
            self.graph.stored.append(self._stored[name])
        return self._stored[name]

    def folded(self, key: Hashable, name: str, build: Callable[[], _T]) -> _T:
        """Nodes on constants alone, which ORT computes at load. All programs share the result."""
        if key not in self._folded:
            with self.at_top(name):
                self._folded[key] = build()
        return cast(_T, self._folded[key])

    def cast(self, value: Value, element: Element) -> Value:
        return self("Cast", value, to=ONNX_TYPE[element])

    def input(self, name: str, element: Element, shape: Shape) -> Value:
        """The graph's input of that name, declared by the first to ask for it."""
        if name not in self._inputs:
            self._inputs[name] = Value(name, element, shape)
            self.graph.inputs.append(self._inputs[name])
        return self._inputs[name]

    def output(self, value: Value, name: str, element: Element, shape: Shape) -> None:
        """Make a node's result an output, with no node between: a copy would undo aliasing."""
        program = self._programs[self._current]
        if program is self.graph:
            value.name, value.element, value.shape = name, element, shape
            program.outputs.append(value)
        else:
            program.declared.append((value, Value(name, element, shape)))

    @contextmanager
    def scope(self, name: str) -> Iterator[None]:
        """Name nodes under `name`, which starts from its program's root after a slash."""
        outer, program = self._path, self._programs[self._current]
        root = "" if program is self.graph else program.name
        self._path = (root + name if name.startswith("/") else f"{outer}/{name}").rstrip("/")
        try:
            yield
        finally:
            self._path = outer

    @contextmanager
    def at_top(self, name: str, graph: Graph | None = None) -> Iterator[None]:
        """Build ahead of any open branch, in the main graph or in one that is around it."""
        inner, self._current = self._current, graph or self.graph
        try:
            with self.scope(name):
                yield
        finally:
            self._current = inner

    def body(
        self,
        name: str,
        build: Callable[..., Sequence[Value]],
        inputs: Sequence[Value] = (),
        *,
        program: bool = False,
    ) -> Graph:
        """The branch of an If or the body of a Loop. `build` takes its inputs.

        A `program` is a whole decoder: it is the root of its nodes' names, and declares outputs.
        """
        outer = self._current
        with self.scope(name):
            body = self._current = Graph(self._unique(self._path), list(inputs))
            self._programs[body] = body if program else self._programs[outer]
            for value in inputs:
                value.name = self._unique(f"{self._path}/{value.name}")
            body.outputs = list(build(*inputs))
        self._current = outer
        return body

    def finish(self) -> Graph:
        self.graph.prune()
        return self.graph

    def _reshape(self, x: Operand, shape: Operand, **attributes: Any) -> Value:
        """Of two in a row, one that states every size takes the place of both.

        There is no node where the value is known to have those sizes already.
        """
        assert isinstance(x, Value)
        source = self._reshaped.get(x, x)
        stated = isinstance(shape, list) and 0 not in shape
        if stated and source.shape and len(source.shape) > 1 and shape == [-1, *source.shape[1:]]:
            return source
        (result,) = self.several("Reshape", 1, source if stated else x, shape, **attributes)
        self._reshaped[result] = source
        return result

    def _unique(self, name: str) -> str:
        self._names[name] += 1
        count = self._names[name]
        return name if count == 1 else self._unique(f"{name}_{count}")
