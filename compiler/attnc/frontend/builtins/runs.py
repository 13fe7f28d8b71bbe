"""The built-ins that work on each run of `per` elements in a row, and those that use positions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from attnc.diagnostics import error
from attnc.frontend.builtins.tensors import elementwise, make, row_or_weight, run_length
from attnc.frontend.calls import Call, Library
from attnc.frontend.kinds import COUNT, INDEX, TENSOR, Given, instance, list_of
from attnc.frontend.values import Function, Value
from attnc.ir import program, runs
from attnc.ir.attention import Rotation
from attnc.ir.program import Tensor

LIBRARY = Library()


@LIBRARY.function("x", "start", "width", per=None)
def slice_(call: Call) -> Value:
    x, start, width = row_or_weight(call), call.get("start", INDEX), call.get("width", COUNT)
    per = run_length(call, x)
    if start + width > per:
        whole = "the tensor's width" if per == x.width else "a run's length"
        raise error(f"this slice ends at {start + width}, beyond {whole} of {per}", call.span)
    op = program.Slice(start, None if per == x.width else per)
    return x if width == per else make(call, op, x.width // per * width, x)


@LIBRARY.function("xs", heads=1)
def concat(call: Call) -> Value:
    xs, heads = call.get("xs", list_of("a list of tensors", TENSOR)), call.get("heads", COUNT)
    if not xs:
        raise error("`concat` needs at least one tensor", call.at("xs"))
    for x in xs:
        if x.width % heads:
            raise error(f"{heads} heads do not divide the width {x.width}", call.at("heads"))
    width = _width(call, sum(x.width for x in xs))
    return xs[0] if len(xs) == 1 else make(call, runs.Concat(heads), width, *xs)


@LIBRARY.function("x", "n", per=None)
def spread(call: Call) -> Value:
    x, times = row_or_weight(call), call.get("n", COUNT)
    op = runs.Spread(times, run_length(call, x))
    return x if times == 1 else make(call, op, _width(call, x.width * times), x)


@LIBRARY.function("x", per=None)
def sum_(call: Call) -> Value:
    return _reduced(call, runs.Sum, row_or_weight(call))


@LIBRARY.function("x", per=None)
def mean(call: Call) -> Value:
    x, evaluator = row_or_weight(call), call.evaluator
    with evaluator.inside(replace(evaluator.context, in_f32=True)):  # the sum may overflow f16
        total = _reduced(call, runs.Sum, x)
    count = Given(x.width // total.width, call.span)
    return elementwise(evaluator, "/", Given(total, call.span), count, call.span)


def extreme(call: Call) -> Tensor:
    """`max` or `min` of one argument."""
    x = row_or_weight(call, "a")
    return _reduced(call, runs.Max if call.name == "max" else runs.Min, x)


def _reduced(call: Call, op: Callable[[int], program.Op], x: Tensor) -> Tensor:
    per = run_length(call, x)
    return make(call, op(per), x.width // per, x)


@LIBRARY.function("x", per=None)
def softmax(call: Call) -> Value:
    x = call.get("x", TENSOR)
    return make(call, runs.Softmax(run_length(call, x)), x.width, x)


@LIBRARY.function("x", "k", per=None)
def top_k(call: Call) -> Value:
    x, count = call.get("x", TENSOR), call.get("k", COUNT)
    if count > (per := run_length(call, x)):
        raise error(f"`k` is {count}, but there are only {per} to choose from", call.at("k"))
    return make(call, runs.TopK(count, per), x.width, x)


@LIBRARY.function("x")
def position(call: Call) -> Value:
    if not isinstance(call.given["x"].value, Tensor):
        call.get("x", TENSOR)
    return make(call, runs.Numbers(), 1, _positions(call))


@LIBRARY.function("x", "rope", per=None)
def rotate(call: Call) -> Value:
    x, given = call.get("x", TENSOR), call.given["rope"]
    per = run_length(call, x)
    if isinstance(given.value, Function):
        given = Given(call.evaluator.apply(given.value, [per], given.span), given.span)
    rotation = instance("a rotation, or a function that gives one", Rotation).take(given, "`rope`")
    if rotation.axes or rotation.parts > 1:
        hint = "make it the `rope` of the attention group"
        raise error("`rotate` takes no rotation with axes or parts", given.span, hint)
    if call.evaluator.shrink:  # frequencies that were listed for the full size
        rotation = rotation.shortened(max(per // 2, 1))
    if (turned := 2 * len(rotation.frequencies)) > per:
        raise error(f"this rotation turns {turned} elements, but a run has {per}", given.span)
    return make(call, runs.Rotate(rotation, per), x.width, x, _positions(call))


def _positions(call: Call) -> Tensor:
    trace = call.evaluator.trace
    if not trace or "tokens" not in trace.inputs:
        hint = "an encoder and an expert's activation have none"
        raise error(f"`{call.name}` needs the positions of the decoder's tokens", call.span, hint)
    return call.evaluator.input("positions", 0, call.span)


def _width(call: Call, width: int) -> int:
    return COUNT.take(Given(width, call.span), "the width of the result")
