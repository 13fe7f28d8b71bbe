"""Building masks and biases, within bounds that keep every later walk of them cheap."""

from __future__ import annotations

from typing import Any

from attnc import limits
from attnc.diagnostics import Span, error
from attnc.frontend.calls import Call, Library
from attnc.frontend.kinds import COUNT, TOKENS, Given, Kind, kind
from attnc.frontend.values import Mask, Term, Value, is_number, is_whole
from attnc.ir import masks

LIBRARY = Library(q=Term(masks.Q), k=Term(masks.K), head=Term(masks.HEAD))

_MASK: Kind[Mask | bool] = kind("a mask", lambda value: isinstance(value, Mask | bool))
_TERM: Kind[Term | float] = kind(
    "a number or a bias", lambda value: isinstance(value, Term) or is_number(value)
)
_BLOCKS: Kind[masks.Blocks] = kind(
    "blocks, such as `runs_of([...])`", lambda value: isinstance(value, masks.Blocks)
)


def as_mask(given: Given, what: str) -> Mask:
    value = _MASK.take(given, what)
    return value if isinstance(value, Mask) else Mask(masks.Truth(value))


def as_term(given: Given, what: str) -> Term:
    value = _TERM.take(given, what)
    if isinstance(value, Term):
        return value
    _check_constant(value, given.span)
    return Term(masks.Number(value), is_whole(value))


def arithmetic(operator: Any, left: Term, right: Term, span: Span) -> Term:
    divisor = right.node.value if isinstance(right.node, masks.Number) else None
    if operator == "**":
        raise error("`**` does not work on positions", span, "multiply instead")
    if operator == "/" and (divisor is None or abs(divisor) < 1 / limits.COUNT):
        raise error("positions can be divided only by a constant that is not near 0", span)
    if operator in ("//", "%") and not (left.whole and is_whole(divisor) and divisor > 0):
        message = f"`{operator}` takes whole positions and a positive whole constant"
        raise error(message, span)
    whole = left.whole and right.whole and operator != "/"
    return Term(masks.Arithmetic(operator, left.node, right.node), whole, *_grow(span, left, right))


def negative(term: Term, span: Span) -> Term:
    return arithmetic("-", Term(masks.Number(0)), term, span)


def compare(operator: Any, left: Term, right: Term, span: Span) -> Mask:
    if not (left.whole and right.whole):
        hint = "runtimes round fractions differently; use `//`, or multiply both sides"
        raise error("a mask can compare only whole numbers", span, hint)
    if operator == "!=":
        return negate(compare("==", left, right, span), span)
    if operator in (">", ">="):
        return compare(operator.replace(">", "<"), right, left, span)
    return Mask(masks.Compare(operator, left.node, right.node), *_grow(span, left, right))


def negate(mask: Mask, span: Span) -> Mask:
    return Mask(masks.Not(mask.node), *_grow(span, mask))


def join(operator: Any, left: Mask, right: Mask, span: Span) -> Mask:
    for one, other in ((left, right), (right, left)):
        if isinstance(one.node, masks.Truth):
            return other if one.node.value == (operator == "and") else one
    return Mask(masks.Logic(operator, left.node, right.node), *_grow(span, left, right))


def per_head(values: tuple[Value, ...], index: Term, span: Span) -> Term:
    if index.node != masks.HEAD:
        raise error("only `head` itself can index a list in a mask or bias", span)
    numbers = tuple(value for value in values if is_number(value))
    if len(numbers) < len(values) or not 0 < len(numbers) <= limits.HEADS:
        raise error("a list indexed by `head` must hold one number for each head", span)
    for number in numbers:
        _check_constant(number, span)
    return Term(masks.PerHead(numbers), all(map(is_whole, numbers)))


@LIBRARY.function("mask", "a", "b")
def select(call: Call) -> Value:
    mask = as_mask(call.given["mask"], "`mask`")
    a, b = (as_term(call.given[name], f"`{name}`") for name in "ab")
    node = masks.Select(mask.node, a.node, b.node)
    return Term(node, a.whole and b.whole, *_grow(call.span, mask, a, b))


@LIBRARY.function("ids")
def runs_of(call: Call) -> Value:
    ids = set(call.get("ids", TOKENS))
    if not 0 < len(ids) <= limits.BLOCK_TOKENS:
        raise error(f"`runs_of` takes 1 to {limits.BLOCK_TOKENS} token ids", call.at("ids"))
    return masks.Runs(tuple(sorted(ids)))


@LIBRARY.function("n")
def first_tokens(call: Call) -> Value:
    return masks.Prefix(call.get("n", COUNT))


@LIBRARY.function("blocks")
def together(call: Call) -> Value:
    return Mask(masks.SameBlock(call.get("blocks", _BLOCKS)))


def _check_constant(value: float, span: Span) -> None:
    if abs(value) >= limits.COUNT:
        hint = "to hide a key, leave it out of the mask" if value < 0 else None
        raise error("a constant in a mask or bias must be below 2**31 in magnitude", span, hint)


def _grow(span: Span, *parts: Mask | Term) -> tuple[int, int]:
    size, depth = 1 + sum(part.size for part in parts), 1 + max(part.depth for part in parts)
    if size > limits.FORMULA_NODES:
        raise error(f"this mask or bias has more than {limits.FORMULA_NODES} parts", span)
    if depth > limits.NESTING:
        raise error(f"this mask or bias is nested more than {limits.NESTING} deep", span)
    return size, depth
