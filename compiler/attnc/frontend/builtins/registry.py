"""Every built-in name. Those for lists, numbers and the target are defined here."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping

from attnc.diagnostics import error
from attnc.frontend import operators
from attnc.frontend.builtins import (
    decoders,
    experts,
    formulas,
    head_linear,
    media,
    patches,
    recurrent,
    runs,
    tensors,
)
from attnc.frontend.calls import Call, Library, Run
from attnc.frontend.kinds import (
    COUNT,
    F32,
    FLAG,
    FUNCTION,
    INDEX,
    LIST,
    NUMBER,
    POSITIVE,
    TEXT,
    WHOLE,
    Given,
    instance,
    list_of,
    optional,
)
from attnc.frontend.values import Borrow, Builtin, Record, Term, Value, is_number
from attnc.ir.attention import Group, Rotation
from attnc.ir.program import Tensor, Weight
from attnc.options import choose
from attnc.targets.table import NAMES

CONSTANTS: Mapping[str, Value] = {"true": True, "false": False, "none": None}

_LIBRARY = Library(pi=math.pi)


@_LIBRARY.function("x", "n")
def repeat(call: Call) -> Value:
    return (call.given["x"].value,) * _length(call)


@_LIBRARY.function("xs", "n")
def cycle(call: Call) -> Value:
    items = call.get("xs", LIST)
    if not items:
        raise error("`cycle` cannot repeat an empty list", call.at("xs"))
    return tuple(items[index % len(items)] for index in range(_length(call)))


@_LIBRARY.function("n")
def range_(call: Call) -> Value:
    return tuple(range(_length(call)))


def _length(call: Call) -> int:
    length = call.get("n", INDEX)
    call.evaluator.make_room(length, call.at("n"))
    return length


@_LIBRARY.function("xs")
def len_(call: Call) -> Value:
    return len(call.get("xs", LIST))


@_LIBRARY.function("n")
def text(call: Call) -> Value:
    return str(call.get("n", WHOLE))


@_LIBRARY.function("xs", "start", "f")
def fold(call: Call) -> Value:
    result, step = call.given["start"].value, call.get("f", FUNCTION)
    for item in call.get("xs", LIST):
        result = call.evaluator.apply(step, (result, item), call.at("f"))
    return result


def _on_tensors_too(on_numbers: Run) -> Run:
    @functools.wraps(on_numbers)
    def run(call: Call) -> Value:
        is_tensor = isinstance(call.given["x"].value, Tensor | Weight)
        return tensors.activation(call) if is_tensor else on_numbers(call)

    return run


@_LIBRARY.function("x")
@_on_tensors_too
def exp(call: Call) -> Value:
    return operators.calculate("**", math.e, call.get("x", NUMBER), call.span)


@_LIBRARY.function("x")
@_on_tensors_too
def sqrt(call: Call) -> Value:
    if (x := call.get("x", NUMBER)) < 0:
        raise error(f"{x} has no square root", call.at("x"))
    return math.sqrt(x)


@_LIBRARY.function("x")
@_on_tensors_too
def log(call: Call) -> Value:
    if (x := call.get("x", NUMBER)) <= 0:
        raise error(f"{x} has no logarithm", call.at("x"))
    return math.log(x)


@_LIBRARY.function("x")
@_on_tensors_too
def floor(call: Call) -> Value:
    return operators.checked_number(math.floor(call.get("x", NUMBER)), call.span)


@_LIBRARY.function("x")
def ceil(call: Call) -> Value:
    return operators.checked_number(math.ceil(call.get("x", NUMBER)), call.span)


@_LIBRARY.function("x")
@_on_tensors_too
def abs_(call: Call) -> Value:
    if isinstance(x := call.given["x"].value, Term):
        return formulas.arithmetic("max", x, formulas.negative(x, call.span), call.span)
    return abs(call.get("x", NUMBER))


@_LIBRARY.function("x", low=None, high=None)
def clamp(call: Call) -> Value:
    x, low, high = call.given["x"], call.given["low"], call.given["high"]
    if is_number(low.value) and is_number(high.value) and low.value > high.value:
        raise error(f"`low` is {low.value}, which is above `high`, {high.value}", call.span)
    for operator, bound in (("max", low), ("min", high)):
        if bound.value is not None:
            x = Given(operators.binary(call.evaluator, operator, x, bound, call.span), x.span)
    return x.value


def _extreme(call: Call) -> Value:
    # A `b` that is given, and happens to be `none`, must not turn into a reduction.
    if call.given["b"].value is None and call.at("b") is call.span:
        if isinstance(call.given["a"].value, Tensor | Weight):
            return runs.extreme(call)
        hint = "with one argument, it takes a tensor and gives one number for each run"
        raise error(f"this call of `{call.name}` lacks `b`", call.span, hint)
    if call.given["per"].value is not None:
        raise error(f"`{call.name}` takes `b` or `per`, but not both", call.at("per"))
    return operators.binary(call.evaluator, call.name, call.given["a"], call.given["b"], call.span)


def _record(call: Call) -> Value:
    return Record({name: given.value for name, given in call.given.items()})


for _name in ("min", "max"):
    _LIBRARY[_name] = Builtin(_name, ("a", "b", "per"), {"b": None, "per": None}, _extreme)
_LIBRARY["record"] = Builtin("record", None, {}, _record)


@_LIBRARY.function("frequencies", scale=1, interleaved=False, limit=None)
def rotation(call: Call) -> Value:
    frequencies = call.get("frequencies", list_of("a list of numbers that fit f32", F32))
    if not frequencies:
        raise error("a rotation needs at least one frequency", call.at("frequencies"))
    return Rotation(
        tuple(map(float, frequencies)),
        float(call.get("scale", POSITIVE)),
        call.get("interleaved", FLAG),
        call.get("limit", optional(COUNT)),
    )


@_LIBRARY.function("group")
def borrow(call: Call) -> Value:
    return Borrow(call.get("group", instance("an attention group", Group)))


@_LIBRARY.function("n", "small")
def size(call: Call) -> Value:
    small = call.get("small", COUNT)
    if isinstance(call.given["n"].value, Term):  # a window may differ by head or by position
        if call.evaluator.shrink:
            cap = Given(small, call.span)
            return operators.binary(call.evaluator, "min", call.given["n"], cap, call.span)
        return call.given["n"].value
    n = INDEX.take(call.given["n"], "a size")
    return min(n, small) if call.evaluator.shrink else n


@_LIBRARY.function("condition", "message", value=None)
def require(call: Call) -> Value:
    if not call.get("condition", FLAG):
        raise error(call.get("message", TEXT), call.at("condition"))
    return call.given["value"].value


@_LIBRARY.function("capability")
def supports(call: Call) -> Value:
    name = choose("capability", call.get("capability", TEXT), tuple(NAMES), call.at("capability"))
    return call.evaluator.supports(name, call.span)


BUILTINS: Mapping[str, Value] = {
    **CONSTANTS,
    **_LIBRARY,
    **formulas.LIBRARY,
    **tensors.LIBRARY,
    **runs.LIBRARY,
    **experts.LIBRARY,
    **recurrent.LIBRARY,
    **head_linear.LIBRARY,
    **decoders.LIBRARY,
    **media.LIBRARY,
    **patches.LIBRARY,
}
