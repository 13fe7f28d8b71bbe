"""The syntax tree. Every node has the span of its text."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from attnc.diagnostics import Source, Span


@dataclass(frozen=True, eq=False)
class Node:
    span: Span = field(repr=False)


@dataclass(frozen=True, eq=False)
class Literal(Node):
    """A number or a text. A version with two dots, such as `1.28.0`, is a text."""

    value: int | float | str


@dataclass(frozen=True, eq=False)
class Name(Node):
    text: str


@dataclass(frozen=True, eq=False)
class Parenthesised(Node):
    inner: Node


@dataclass(frozen=True, eq=False)
class List(Node):
    items: tuple[Node, ...]


@dataclass(frozen=True, eq=False)
class Comprehension(Node):
    item: Node
    name: Name
    over: Node
    condition: Node | None = None


@dataclass(frozen=True, eq=False)
class Unary(Node):
    operator: str
    operand: Node


@dataclass(frozen=True, eq=False)
class Binary(Node):
    operator: str
    left: Node
    right: Node


@dataclass(frozen=True, eq=False)
class Choice(Node):
    condition: Node
    then: Node
    otherwise: Node


@dataclass(frozen=True, eq=False)
class Argument(Node):
    name: Name | None
    value: Node


@dataclass(frozen=True, eq=False)
class Call(Node):
    function: Node
    arguments: tuple[Argument, ...]


@dataclass(frozen=True, eq=False)
class Index(Node):
    owner: Node
    index: Node


@dataclass(frozen=True, eq=False)
class Member(Node):
    owner: Node
    name: Name


@dataclass(frozen=True, eq=False)
class Parameter(Node):
    name: Name
    default: Node | None


@dataclass(frozen=True, eq=False)
class Function(Node):
    parameters: tuple[Parameter, ...]
    result: Node


@dataclass(frozen=True, eq=False)
class Definition(Node):
    """`keyword` is `let`, `fn`, `mask`, `bias` or `feature`."""

    keyword: str
    name: Name
    value: Node


@dataclass(frozen=True, eq=False)
class Check(Node):
    """A line of a body that gives no value, and may refuse. It runs if its `condition` holds."""

    condition: Node | None
    action: Node


@dataclass(frozen=True, eq=False)
class Body(Node):
    lines: tuple[Definition | Check, ...]
    result: Node


@dataclass(frozen=True, eq=False)
class Within(Node):
    prefix: Node
    body: Body


@dataclass(frozen=True, eq=False)
class InF32(Node):
    body: Body


@dataclass(frozen=True, eq=False)
class Field(Node):
    name: Name
    value: Node


@dataclass(frozen=True, eq=False)
class Block(Node):
    """`keyword` is `attention`, `target`, `model` or `cache`. The last two are their own `name`."""

    keyword: str
    name: Name
    fields: tuple[Field, ...]


@dataclass(frozen=True, eq=False)
class Import(Node):
    path: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Version(Node):
    pass


@dataclass(frozen=True, eq=False)
class ReaderLabel(Node):
    pass


Statement = Import | Definition | Block


@dataclass(frozen=True, eq=False)
class Module(Node):
    """`reader` is the place of `reader:`, if what follows it was parsed too."""

    statements: tuple[Statement, ...]
    reader: Span | None = None

    def is_for_reader(self, node: Node) -> bool:
        return self.reader is not None and node.span.start > self.reader.start

    @property
    def source(self) -> Source:
        return self.span.source

    def blocks(self, keyword: str) -> tuple[Block, ...]:
        return tuple(s for s in self.statements if isinstance(s, Block) and s.keyword == keyword)


def children(node: Node) -> Iterator[Node]:
    for value in vars(node).values():
        for item in value if isinstance(value, tuple) else (value,):
            if isinstance(item, Node):
                yield item


def walk(root: Node) -> Iterator[Node]:
    pending = [root]
    while pending:
        yield (node := pending.pop())
        pending += children(node)
