"""The built-ins that make tensors. Each checks its widths and adds one step to the program."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from attnc.diagnostics import Span, error
from attnc.frontend.calls import Call, Evaluation, Library
from attnc.frontend.kinds import (
    COUNT,
    F32,
    FLAG,
    INDICES,
    POSITIVE,
    SMALLEST_F32,
    TENSOR,
    TEXT,
    WEIGHT,
    Given,
    instance,
    list_of,
    optional,
    whole,
)
from attnc.frontend.values import Builtin, Value, describe, is_number
from attnc.ir import program as ops
from attnc.ir.attention import Group, Layer, PlainLayer
from attnc.ir.indices import Indices
from attnc.ir.masks import blocks_of
from attnc.ir.patches import AttendPatches
from attnc.ir.program import Tensor, Weight
from attnc.ir.runs import Concat, Numbers, Spread

LIBRARY = Library()


def arithmetic(
    evaluator: Evaluation, operator: str, left: Given, right: Given, span: Span
) -> Tensor:
    """Any operator. Those that the IR lacks are made of those that it has."""

    def step(operator: str, a: Value, b: Value) -> Tensor:
        return elementwise(evaluator, operator, Given(a, left.span), Given(b, right.span), span)

    a, b = left.value, right.value
    if operator == "==":
        return step("*", step("<=", a, b), step(">=", a, b))
    if operator == "!=":
        return step("+", step("<", a, b), step(">", a, b))
    if operator not in ("//", "%"):
        return step(operator, a, b)
    with evaluator.inside(replace(evaluator.context, in_f32=True)):
        ratio = step("/", a, b)
        times = evaluator.tensor(ops.Activation("floor"), (ratio,), ratio.width, span)
        return times if operator == "//" else step("-", a, step("*", times, b))


def elementwise(
    evaluator: Evaluation, operator: Any, left: Given, right: Given, span: Span
) -> Tensor:
    if operator == "/" and is_number(right.value) and abs(right.value) < SMALLEST_F32:
        raise error("this divides by zero", span)
    a, b = (operand(evaluator, given) for given in (left, right))
    alone = not (a.has_rows or b.has_rows)
    rows = max(t.width for t in (a, b) if alone or not isinstance(t.op, ops.Constant))
    if not {a.width, b.width} <= {1, rows}:
        raise error(f"`{operator}` gets widths {a.width} and {b.width}, which differ", span)
    return evaluator.tensor(ops.Elementwise(operator), (a, b), rows, span)


def operand(evaluator: Evaluation, given: Given) -> Tensor:
    value = given.value
    if isinstance(value, Tensor):
        return value if value.width else evaluator.tensor(Numbers(), (value,), 1, given.span)
    if isinstance(value, Weight):
        width = COUNT.take(Given(math.prod(value.shape), given.span), "a weight's size")
        return evaluator.tensor(ops.Constant(value), (), width, given.span)
    if is_number(value):
        number = float(F32.take(given, "a tensor's operand"))
        return evaluator.tensor(ops.Constant(number), (), 1, given.span)
    raise error(
        f"arithmetic on a tensor cannot use {describe(value)}",
        given.span,
        "it takes tensors, numbers, and weights of 1 or `width` elements",
    )


def named_weight(call: Call, name: str, *shape: int) -> Weight:
    full = call.evaluator.text(call.evaluator.context.qualify(name), call.span)
    return Weight(full, shape, call.span, call.evaluator.origin or call.span)


def named_part(call: Call, part: str, *shape: int) -> Weight:
    return named_weight(call, f"{call.get('name', TEXT)}.{part}".removeprefix("."), *shape)


def make(call: Call, op: ops.Op, width: int, *inputs: Tensor) -> Tensor:
    return call.evaluator.tensor(op, inputs, width, call.span)


def row_or_weight(call: Call, name: str = "x") -> Tensor:
    """An argument that is a tensor, a weight, or a function of a weight."""
    given = call.given[name]
    if isinstance(given.value, Weight) or (isinstance(given.value, Tensor) and given.value.width):
        return operand(call.evaluator, given)
    return call.get(name, TENSOR)


def run_length(call: Call, x: Tensor) -> int:
    """The argument `per`, which is the whole row if it is `none`."""
    per = call.get("per", optional(COUNT)) or x.width
    if x.width % per:
        raise error(f"`per` is {per}, which does not divide the width {x.width}", call.at("per"))
    return per


@LIBRARY.function("name", "shape")
def weight(call: Call) -> Value:
    shape = call.get("shape", list_of("a list of positive whole numbers", COUNT))
    if len(shape) > 5:
        raise error(f"a weight has at most 5 axes, not {len(shape)}", call.at("shape"))
    return named_weight(call, call.get("name", TEXT), *shape)


@LIBRARY.function("indices", "table", width=None)
def lookup(call: Call) -> Value:
    given, table = call.given["indices"].value, call.get("table", WEIGHT)
    if isinstance(given, Tensor) and given.width == 1 and given.has_rows:
        indices = make(call, Indices(), 0, given)
    else:
        indices = call.get("indices", INDICES)
    if len(table.shape) < 2:
        raise error("a table needs at least two axes, [rows, width]", call.at("table"))
    row = Given(math.prod(table.shape[1:]), call.at("table"))
    width = COUNT.take(row, "the width of a table's row")
    if stated := call.get("width", optional(COUNT)):
        if stated not in (math.prod(table.shape[axis:]) for axis in range(1, len(table.shape))):
            message = f"no last axes of the shape {list(table.shape)} hold {stated} numbers"
            raise error(message, call.at("width"))
        width = stated
    return make(call, ops.Lookup(table), width, indices)


@LIBRARY.function("tokens")
def positions(call: Call) -> Value:
    if call.get("tokens", INDICES).op != ops.Input("tokens"):
        raise error("`positions` takes the decoder's tokens", call.at("tokens"))
    return call.evaluator.input("positions", 0, call.span)


@LIBRARY.function("x", "name", "width", bias=False, transposed=False)
def linear(call: Call) -> Value:
    x, width = call.get("x", TENSOR), call.get("width", COUNT)
    transposed = call.get("transposed", FLAG)
    matrix = named_part(call, "weight", *((x.width, width) if transposed else (width, x.width)))
    bias = named_part(call, "bias", width) if call.get("bias", FLAG) else None
    return make(call, ops.Linear(matrix, bias, transposed), width, x)


@LIBRARY.function("x", "matrix", bias=None, transposed=False)
def matmul(call: Call) -> Value:
    x, matrix = call.get("x", TENSOR), call.get("matrix", WEIGHT)
    bias, transposed = call.get("bias", optional(WEIGHT)), call.get("transposed", FLAG)
    if len(shape := matrix.shape) < 2 or (transposed and len(shape) > 2):
        raise error(f"a weight of shape {list(shape)} is no matrix here", call.at("matrix"))
    width, columns = shape[::-1] if transposed else (shape[0], math.prod(shape[1:]))
    if columns != x.width:
        message = f"`x` has width {x.width}, but a matrix of shape {list(shape)} takes {columns}"
        raise error(message, call.at("matrix"))
    if bias and bias.shape != (width,):
        raise error(
            f"`bias` has the shape {list(bias.shape)}, but needs [{width}]", call.at("bias")
        )
    return make(call, ops.Linear(matrix, bias, transposed), width, x)


@LIBRARY.function("x", name=None, eps=1e-6, per=None, offset=0)
def rms_norm(call: Call) -> Value:
    return _norm(call, "rms", bias=False)


@LIBRARY.function("x", name=None, eps=1e-5, bias=True, per=None, offset=0)
def layer_norm(call: Call) -> Value:
    return _norm(call, "layer", bias=call.get("bias", FLAG))


def _norm(call: Call, kind: Any, *, bias: bool) -> Tensor:
    x = call.get("x", TENSOR)
    per = run_length(call, x)
    named = call.get("name", optional(TEXT)) is not None
    eps, offset = float(call.get("eps", POSITIVE)), float(call.get("offset", F32))
    if offset and not named:
        raise error("`offset` is added to a weight, so it needs a `name`", call.at("offset"))
    scale = named_part(call, "weight", per) if named else None
    shift = named_part(call, "bias", per) if named and bias else None
    return make(call, ops.Norm(kind, scale, shift, eps, per, offset), x.width, x)


def activation(call: Call) -> Value:
    """The function that the call names, of each element."""
    x = row_or_weight(call)
    name: Any = call.name
    return make(call, ops.Activation(name), x.width, x)


for _name in ("silu", "gelu", "gelu_tanh", "relu", "tanh", "sigmoid", "softplus"):
    LIBRARY[_name] = Builtin(_name, ("x",), {}, activation)


@LIBRARY.function("x")
def width(call: Call) -> Value:
    return call.get("x", TENSOR).width


@LIBRARY.function("layer", "query", key=None, value=None, sinks=None, value_dim=None, latent=None)
def attend(call: Call) -> Value:
    if isinstance(plain := call.given["layer"].value, PlainLayer):
        message = f'layer {plain.index} is the text "{plain.name}", so it does not attend'
        hint = "test `layer.attends` first, or put an attention group in its place in `layers`"
        raise error(message, call.span, hint)
    trace = call.evaluator.trace
    if isinstance(alone := call.given["layer"].value, Group) and trace and trace.of_patches:
        return _attend_patches(call, alone)
    layer = call.get("layer", instance("one of the decoder's `layers`", Layer))
    group = layer.group
    value_dim = call.get("value_dim", optional(whole(1, group.head_dim))) or group.head_dim
    passed = [name for name in ("key", "value", "latent") if call.given[name].value is not None]
    if latent := "latent" in passed:
        if len(passed) > 1:
            raise error("`latent` is the key and the value, so give neither", call.at("latent"))
        if group.rope:
            hint = "give the group no `rope`, and use `rotate` on the parts that turn"
            raise error(f"group `{group.name}` would rotate the latent", call.at("latent"), hint)
    if layer.lender is not None and passed:
        hint = "pass only `query` when `layer.borrows`, or take `borrow` out of `layers`"
        raise error(f"layer {layer.index} borrows its cache, but gets its own", call.span, hint)
    if layer.lender is None and len(passed) < 2 and not latent:
        message = f"layer {layer.index} owns a cache, so it needs `key` and `value`"
        raise error(message, call.span)
    inputs = [_heads(call, name, group, value_dim) for name in ("query", *passed)]
    sinks = call.get("sinks", optional(WEIGHT))
    if sinks and sinks.shape != (group.heads,):
        message = f"`sinks` has the shape {list(sinks.shape)}, but needs [{group.heads}]"
        raise error(message, call.at("sinks"), "it holds one logit for each query head")
    if latent:
        inputs.append(inputs[1])
    elif passed and value_dim < group.head_dim:
        inputs[2] = _widened(call, inputs[2], group.kv_heads, group.head_dim)
    result = make(call, ops.Attend(layer, sinks, latent), inputs[0].width, *inputs)
    if value_dim == group.head_dim:
        return result
    return make(call, ops.Slice(0, group.head_dim), group.heads * value_dim, result)


def _attend_patches(call: Call, group: Group) -> Tensor:
    for name in ("sinks", "value_dim", "latent"):
        if call.given[name].value is not None:
            raise error(f"an encoder's attention takes no `{name}`", call.at(name))
    if group.scores:
        raise error("an encoder's attention gives no `scores`", group.at("scores"))
    for name, formula in (("mask", group.mask), ("bias", group.bias)):
        if blocks_of(formula):
            hint = "it sees one image at a time, and `q` and `k` count that image's patches"
            raise error(f"an encoder's {name} cannot use blocks", group.at(name), hint)
    inputs = [_heads(call, name, group, group.head_dim) for name in ("query", "key", "value")]
    return make(call, AttendPatches(group), inputs[0].width, *inputs)


def _heads(call: Call, name: str, group: Group, value_dim: int) -> Tensor:
    tensor = call.get(name, TENSOR)
    heads = group.heads if name == "query" else group.kv_heads
    size = value_dim if name == "value" else group.head_dim
    if tensor.width != heads * size:
        raise error(
            f"`{name}` has width {tensor.width}, but group `{group.name}` needs "
            f"{heads * size}: {heads} heads of {size}",
            call.at(name),
        )
    return tensor


def _widened(call: Call, value: Tensor, heads: int, head_dim: int) -> Tensor:
    """genai and the kernels want a value as wide as its key. The filling is cut from the result."""
    own = value.width // heads
    first = make(call, ops.Slice(0, own), heads, value)
    filling = make(call, Spread(head_dim - own, 1), heads * (head_dim - own), first)
    return make(call, Concat(heads), heads * head_dim, value, filling)
