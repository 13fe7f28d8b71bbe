"""The built-in that projects each head by its own matrix."""

from __future__ import annotations

from attnc.diagnostics import error
from attnc.frontend.builtins.tensors import make
from attnc.frontend.calls import Call, Library
from attnc.frontend.kinds import COUNT, FLAG, INDEX, TENSOR, WEIGHT, Given, optional
from attnc.frontend.values import Value
from attnc.ir.head_linear import HeadLinear

LIBRARY = Library()


@LIBRARY.function("x", "matrix", "heads", start=0, rows=None, transposed=False)
def head_linear(call: Call) -> Value:
    x, matrix, heads = call.get("x", TENSOR), call.get("matrix", WEIGHT), call.get("heads", COUNT)
    if len(matrix.shape) != 2 or matrix.shape[0] % heads:
        message = f"the matrix is {list(matrix.shape)}, which is not [{heads} * rows, columns]"
        raise error(message, call.at("matrix"))
    own, columns = matrix.shape[0] // heads, matrix.shape[1]
    start = call.get("start", INDEX)
    rows = call.get("rows", optional(COUNT)) or max(own - start, 1)
    if start + rows > own:
        raise error(f"these rows end at {start + rows}, but a head has {own}", call.span)
    transposed = call.get("transposed", FLAG)
    taken, given = (rows, columns) if transposed else (columns, rows)
    if x.width != heads * taken:
        message = f"`x` has width {x.width}, but the matrix takes {heads} heads of {taken}"
        raise error(message, call.at("x"))
    width = COUNT.take(Given(heads * given, call.span), "the width of the result")
    return make(call, HeadLinear(matrix, heads, start, rows, transposed), width, x)
