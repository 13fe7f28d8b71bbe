"""Masks and biases as expression trees over a query position, a key position and a head."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Variable:
    name: Literal["q", "k", "head"]


@dataclass(frozen=True, eq=False)
class Number:
    value: int | float

    # 2 and 2.0 are equal in Python, but only one of them is a whole-number term.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Number) and repr(self.value) == repr(other.value)

    def __hash__(self) -> int:
        return hash(repr(self.value))


@dataclass(frozen=True)
class Arithmetic:
    """The right side of `/` is a `Number` other than 0, and of `//` and `%` a positive whole one.

    `//` and `%` take a whole left side and round down. `-x` is `0 - x`; `abs(x)` is `max(x, -x)`.
    """

    operator: Literal["+", "-", "*", "/", "//", "%", "min", "max"]
    left: Term
    right: Term


@dataclass(frozen=True)
class PerHead:
    """`values[head]`. There is at least one value for each head."""

    values: tuple[int | float, ...]


@dataclass(frozen=True)
class Select:
    condition: Predicate
    then: Term
    otherwise: Term


@dataclass(frozen=True)
class Truth:
    value: bool


@dataclass(frozen=True)
class Compare:
    """Both sides are whole, so every runtime agrees. Other comparisons are written with these."""

    operator: Literal["<", "<=", "=="]
    left: Term
    right: Term


@dataclass(frozen=True)
class Logic:
    operator: Literal["and", "or"]
    left: Predicate
    right: Predicate


@dataclass(frozen=True)
class Not:
    operand: Predicate


@dataclass(frozen=True)
class Runs:
    """Each unbroken run of these token ids is one block."""

    tokens: tuple[int, ...]


@dataclass(frozen=True)
class Prefix:
    """A row's first `length` tokens are one block."""

    length: int


@dataclass(frozen=True)
class SameBlock:
    """The query and the key are real tokens of one block."""

    blocks: Blocks


Blocks = Runs | Prefix
Term = Variable | Number | Arithmetic | PerHead | Select
Predicate = Truth | Compare | Logic | Not | SameBlock
Expression = Term | Predicate

Q, K, HEAD = Variable("q"), Variable("k"), Variable("head")
CAUSAL = Compare("<=", K, Q)


def children(node: Expression) -> tuple[Expression, ...]:
    match node:
        case Arithmetic() | Compare() | Logic():
            return node.left, node.right
        case Select():
            return node.condition, node.then, node.otherwise
        case Not():
            return (node.operand,)
    return ()


def walk(node: Expression) -> Iterator[Expression]:
    yield node
    for child in children(node):
        yield from walk(child)


def blocks_of(*nodes: Expression | None) -> tuple[Blocks, ...]:
    found = (n.blocks for node in nodes if node for n in walk(node) if isinstance(n, SameBlock))
    return tuple(dict.fromkeys(found))


def varies_by_head(*nodes: Expression | None) -> bool:
    return any(n == HEAD or isinstance(n, PerHead) for node in nodes if node for n in walk(node))


def is_whole(term: Term) -> bool:
    match term:
        case Number(value):
            return isinstance(value, int)
        case PerHead(values):
            return all(isinstance(value, int) for value in values)
        case Arithmetic(operator, left, right):
            return operator != "/" and is_whole(left) and is_whole(right)
        case Select(_, then, otherwise):
            return is_whole(then) and is_whole(otherwise)
    return True
