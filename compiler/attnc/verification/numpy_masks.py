"""Masks and biases by brute force in NumPy. It shares no code with the proofs or with emission."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from attnc.ir import masks
from attnc.runtime.session import Array

_OPERATORS: dict[str, np.ufunc] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.true_divide,
    "//": np.floor_divide,
    "%": np.mod,
    "min": np.minimum,
    "max": np.maximum,
    "<": np.less,
    "<=": np.less_equal,
    "==": np.equal,
    "and": np.logical_and,
    "or": np.logical_or,
}


def visible(
    mask: masks.Predicate, tokens: Sequence[int], heads: int, queries: range | None = None
) -> Array:
    """bool [heads, q, k] over one row's real tokens, for all queries or just some."""
    return _Grid(tokens, heads, queries).whole(mask, np.bool_)


def bias(
    term: masks.Term, tokens: Sequence[int], heads: int, queries: range | None = None
) -> Array:
    """float64 [heads, q, k], likewise."""
    return _Grid(tokens, heads, queries).whole(term, np.float64)


def block_numbers(blocks: masks.Blocks, tokens: Sequence[int]) -> Array:
    """For each token, the position where its block starts, or -1 outside any block."""
    if isinstance(blocks, masks.Prefix):
        return np.where(np.arange(len(tokens)) < blocks.length, 0, -1)
    starts: list[int] = []
    for position, token in enumerate(tokens):
        if token not in blocks.tokens:
            starts.append(-1)
        else:
            starts.append(starts[-1] if starts and starts[-1] >= 0 else position)
    return np.array(starts, np.int64)


@dataclass(frozen=True)
class _Grid:
    tokens: Sequence[int]
    heads: int
    queries: range | None

    def whole(self, node: masks.Expression, dtype: type[np.generic]) -> Array:
        shape = (self.heads, self.axis("q").size, len(self.tokens))
        return np.broadcast_to(self.value(node).astype(dtype), shape)

    def axis(self, name: str) -> Array:
        if name == "head":
            return np.arange(self.heads)[:, None, None]
        keys = np.arange(len(self.tokens))
        if name == "k":
            return keys[None, None, :]
        return (keys if self.queries is None else np.array(self.queries))[None, :, None]

    def value(self, node: masks.Expression) -> Array:
        match node:
            case masks.Variable(name):
                return self.axis(name)
            case masks.Number(value) | masks.Truth(value):
                return np.array(value)
            case masks.PerHead(values):
                return np.asarray(np.array(values)[self.axis("head")])
            case masks.Arithmetic() | masks.Compare() | masks.Logic():
                operands = self.value(node.left), self.value(node.right)
                return np.asarray(_OPERATORS[node.operator](*operands))
            case masks.Not(operand):
                return np.asarray(np.logical_not(self.value(operand)))
            case masks.Select(condition, then, otherwise):
                return np.where(self.value(condition), self.value(then), self.value(otherwise))
            case masks.SameBlock(blocks):
                numbers = block_numbers(blocks, self.tokens)
                of_query, of_key = numbers[self.axis("q")], numbers[self.axis("k")]
                return np.asarray((of_query == of_key) & (of_query >= 0))
