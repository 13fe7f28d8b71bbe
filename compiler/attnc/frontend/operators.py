"""What the operators, indexing and members do with each kind of value."""

from __future__ import annotations

import math
import operator as op
from collections.abc import Callable, Mapping
from typing import Any

from attnc import limits
from attnc.diagnostics import Span, did_you_mean, error
from attnc.frontend.builtins import formulas, tensors
from attnc.frontend.calls import Evaluation
from attnc.frontend.kinds import LIST, WHOLE, Given
from attnc.frontend.values import (
    Builtin,
    Closure,
    Function,
    Mask,
    Record,
    Term,
    Value,
    describe,
    is_number,
    is_whole,
)
from attnc.ir.attention import Group, Layer, PlainLayer
from attnc.ir.program import Activation, Tensor, Weight
from attnc.syntax import tree

_COMPARISONS: Mapping[str, Callable[[Any, Any], Any]] = {
    "<": op.lt,
    "<=": op.le,
    ">": op.gt,
    ">=": op.ge,
    "==": op.eq,
    "!=": op.ne,
}
_ARITHMETIC: Mapping[str, Callable[[Any, Any], Any]] = {
    "+": op.add,
    "-": op.sub,
    "*": op.mul,
    "/": op.truediv,
    "//": op.floordiv,
    "%": op.mod,
    "**": op.pow,
    "min": min,
    "max": max,
}
_LIST_HINTS = {
    "+": "`+` joins two lists; put a single item in brackets",
    "*": "write `repeat(x, n)` or `cycle(xs, n)`",
}

_COMPARABLE = (bool, str, Group, Layer | PlainLayer)


def binary(evaluator: Evaluation, operator: str, left: Given, right: Given, span: Span) -> Value:
    """Every operator but `and` and `or`, and also `min` and `max`."""
    a, b = left.value, right.value
    if operator in ("in", "not in"):
        items = LIST.take(right, "what follows `in`")
        evaluator.spend(len(items) // 4, span)
        return any(_equal(evaluator, a, item, span) for item in items) == (operator == "in")
    if is_number(a) and is_number(b):
        if operator in _COMPARISONS:
            return _COMPARISONS[operator](a, b)
        return calculate(operator, a, b, span)
    if all(is_number(value) or isinstance(value, Term) for value in (a, b)):
        build = formulas.compare if operator in _COMPARISONS else formulas.arithmetic
        return build(operator, formulas.as_term(left, ""), formulas.as_term(right, ""), span)
    numeric = all(is_number(value) or isinstance(value, Tensor | Weight) for value in (a, b))
    if operator in ("==", "!=") and not numeric:
        return _equal(evaluator, a, b, span) == (operator == "==")
    if operator != "**" and any(isinstance(value, Tensor | Weight) for value in (a, b)):
        return tensors.arithmetic(evaluator, operator, left, right, span)
    if operator == "+" and isinstance(a, tuple) and isinstance(b, tuple):
        evaluator.make_room(len(a) + len(b), span)
        return a + b
    if operator == "+" and isinstance(a, str) and isinstance(b, str):
        return evaluator.text(a + b, span)
    message = f"`{operator}` does not work on {describe(a)} and {describe(b)}"
    raise error(message, span, _hint(operator, a, b))


def negative(evaluator: Evaluation, given: Given, span: Span) -> Value:
    value = given.value
    if is_number(value):
        return -value
    if isinstance(value, Term):
        return formulas.negative(value, span)
    if isinstance(value, Tensor):
        return tensors.elementwise(evaluator, "*", given, Given(-1, span), span)
    if isinstance(value, Weight):
        x = tensors.operand(evaluator, given)
        return evaluator.tensor(Activation("neg"), (x,), x.width, span)
    raise error(f"`-` does not work on {describe(value)}", span)


def index(evaluator: Evaluation, owner: Given, at: Given, span: Span) -> Value:
    items = LIST.take(owner, "what is indexed")
    if isinstance(at.value, Term):
        evaluator.spend(len(items), span)
        return formulas.per_head(items, at.value, span)
    position = WHOLE.take(at, "an index")
    if not -len(items) <= position < len(items):
        raise error(f"index {position} is outside a list of length {len(items)}", at.span)
    return items[position]


def member(owner: Value, name: tree.Name) -> Value:
    members: Mapping[str, Value] = {}
    if isinstance(owner, Record):
        members = owner.members
    elif isinstance(owner, Group):
        members = _group_members(owner)
    elif isinstance(owner, Layer):
        members = {
            "index": owner.index,
            **_group_members(owner.group),
            "borrows": owner.lender is not None,
            "attends": True,
        }
    elif isinstance(owner, PlainLayer):
        members = {"index": owner.index, "name": owner.name, "borrows": False, "attends": False}
    if name.text not in members:
        listed = f"it has {', '.join(list(members)[:12])}" if members else None
        hint = did_you_mean(name.text, members) or listed
        raise error(f"{describe(owner)} has no member `{name.text}`", name.span, hint)
    return members[name.text]


def _group_members(group: Group) -> dict[str, Value]:
    return {name: getattr(group, name) for name in ("name", "heads", "kv_heads", "head_dim")}


def checked_number(value: float, span: Span) -> float:
    if abs(value) >= (limits.WHOLE_NUMBER if is_whole(value) else math.inf):
        raise error("this number is too large", span)
    return value


def calculate(operator: str, a: float, b: float, span: Span) -> float:
    try:
        endless = operator == "**" and is_whole(a) and abs(a) > 1 and b > 64
        result = math.inf if endless else _ARITHMETIC[operator](a, b)
    except ZeroDivisionError:
        raise error("this divides by zero", span) from None
    except OverflowError:
        result = math.inf
    if isinstance(result, complex):
        raise error("a negative number has no fractional power", span)
    return checked_number(result, span)


def _equal(evaluator: Evaluation, left: Value, right: Value, span: Span) -> bool:
    """Values of different kinds are a mistake, not unequal: `layer.name == local` lacks quotes."""
    pairs = [(left, right)]
    while pairs:
        a, b = pairs.pop()
        if a is None or b is None or (isinstance(a, Function) and isinstance(b, Function)):
            same = a is b
        elif isinstance(a, tuple) and isinstance(b, tuple):
            evaluator.spend(len(a), span)
            same = len(a) == len(b)
            pairs += zip(a, b, strict=False)
        elif any(isinstance(a, kind) and isinstance(b, kind) for kind in _COMPARABLE) or (
            is_number(a) and is_number(b)
        ):
            same = a == b
        else:
            raise error(f"cannot compare {describe(a)} with {describe(b)}", span)
        if not same:
            return False
    return True


def _hint(operator: str, a: Value, b: Value) -> str | None:
    if operator == "+" and {type(a), type(b)} == {str, int}:
        return "`text(n)` gives a whole number's digits"
    for value in (a, b):
        if isinstance(value, Closure | Builtin):
            return f"call the function with its arguments: `{value.name}(...)`"
        if isinstance(value, Mask):
            return "join masks with `and` or `or`; `select(mask, a, b)` turns one into numbers"
        if isinstance(value, tuple):
            return _LIST_HINTS.get(operator)
    return None
