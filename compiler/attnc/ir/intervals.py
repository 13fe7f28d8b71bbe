"""Bounds on a mask expression, for many (query, head, range of keys) rows at once.

The bounds are exact when a range is one key, and otherwise never too tight.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnc.ir import masks as m

# Whole numbers are held in float64, which `proofs` checks is exact for them.
Array = NDArray[Any]
Range = tuple[Array, Array]


@dataclass(frozen=True)
class Rows:
    """`together` says whether a pair is in one block. A prefix left out goes by position.

    A row with a range of queries may also bound `q - k`, as its `gap`.
    """

    q: Range
    k: Range
    head: Array | None
    together: Mapping[m.Blocks, bool | Array]
    gap: Range | None = None


def truth(node: m.Predicate, rows: Rows) -> Range:
    """Whether the predicate holds everywhere in each row, and whether it may hold anywhere."""
    match node:
        case m.Truth(value):
            return _point(value)
        case m.Not(operand):
            always, maybe = truth(operand, rows)
            return ~maybe, ~always
        case m.Logic(operator, left, right):
            join = np.logical_and if operator == "and" else np.logical_or
            (a, b), (c, d) = truth(left, rows), truth(right, rows)
            return join(a, c), join(b, d)
        case m.SameBlock(m.Prefix(length) as blocks) if blocks not in rows.together:
            (q_low, q_high), (k_low, k_high) = rows.q, rows.k
            return (q_high < length) & (k_high < length), (q_low < length) & (k_low < length)
        case m.SameBlock(blocks):
            return _point(rows.together[blocks])
        case m.Compare(operator, left, right):
            (a, b), (c, d) = _sides(left, right, rows)
            if operator == "==":
                return (b <= c) & (d <= a), (a <= d) & (c <= b)
            return (b < c, a < d) if operator == "<" else (b <= c, a <= d)


def bounds(node: m.Term, rows: Rows) -> Range:
    """The least and the greatest value in each row. A `head` of None stands for every head."""
    match node:
        case m.Number(value):
            return _point(float(value))
        case m.Variable("q"):
            return rows.q
        case m.Variable("k"):
            return rows.k
        case m.Variable():
            return (
                (np.asarray(0.0), np.asarray(2.0**16)) if rows.head is None else _point(rows.head)
            )
        case m.PerHead(values):
            per_head = np.asarray(values, np.float64)
            if rows.head is None:
                return per_head.min(), per_head.max()
            return _point(per_head[rows.head.astype(np.int64)])
        case m.Select(condition, then, otherwise):
            always, maybe = truth(condition, rows)
            (a, b), (c, d) = bounds(then, rows), bounds(otherwise, rows)
            low = np.where(always, a, np.where(maybe, np.minimum(a, c), c))
            return low, np.where(always, b, np.where(maybe, np.maximum(b, d), d))
        case m.Arithmetic(operator, left, right):
            return _arithmetic(operator, bounds(left, rows), bounds(right, rows))


def _sides(left: m.Term, right: m.Term, rows: Rows) -> tuple[Range, Range]:
    """Bounds on a comparison's sides. Taken apart, `q` and `k` would lose what the gap says."""
    if rows.gap is None:
        return bounds(left, rows), bounds(right, rows)
    of_q, of_k, rest = _linear(m.Arithmetic("-", left, right), rows)

    def total(*terms: tuple[float, Range]) -> Range:
        scaled = (_arithmetic("*", _point(factor), term) for factor, term in terms)
        return functools.reduce(functools.partial(_arithmetic, "+"), scaled, rest)

    a, b = total((of_q, rows.q), (of_k, rows.k))
    c, d = total((of_q + of_k, rows.q), (-of_k, rows.gap))
    return (np.maximum(a, c), np.minimum(b, d)), _point(0.0)


def _linear(node: m.Term, rows: Rows) -> tuple[float, float, Range]:
    """The term as a multiple of `q`, a multiple of `k`, and bounds on the rest."""
    match node:
        case m.Variable("q" | "k" as name):
            return float(name == "q"), float(name == "k"), _point(0.0)
        case m.Arithmetic("+" | "-" as operator, left, right):
            (a, b, one), (c, d, other) = _linear(left, rows), _linear(right, rows)
            sign = 1 if operator == "+" else -1
            return a + sign * c, b + sign * d, _arithmetic(operator, one, other)
        case m.Arithmetic("*", m.Number(by), term) | m.Arithmetic("*", term, m.Number(by)):
            a, b, rest = _linear(term, rows)
            return a * by, b * by, _arithmetic("*", rest, _point(float(by)))
    return 0.0, 0.0, bounds(node, rows)


def _arithmetic(operator: str, left: Range, right: Range) -> Range:
    (a, b), (c, d) = left, right
    match operator:
        case "+":
            return a + c, b + d
        case "-":
            return a - d, b - c
        case "min":
            return np.minimum(a, c), np.minimum(b, d)
        case "max":
            return np.maximum(a, c), np.maximum(b, d)
        case "//":
            return a // c, b // c
        case "%":
            wraps = a // c != b // c
            return np.where(wraps, 0.0, a % c), np.where(wraps, c - 1, b % c)
        case "/":
            return np.minimum(a / c, b / c), np.maximum(a / c, b / c)
    corners = np.broadcast_arrays(a * c, a * d, b * c, b * d)
    return np.minimum.reduce(corners), np.maximum.reduce(corners)


def _point(value: Any) -> Range:
    array = np.asarray(value)
    return array, array
