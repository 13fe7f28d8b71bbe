"""The built-ins for layers whose state is not keys and values."""

from __future__ import annotations

from attnc import limits
from attnc.diagnostics import error
from attnc.frontend.builtins.tensors import make, named_part
from attnc.frontend.calls import Call, Library
from attnc.frontend.kinds import COUNT, FLAG, POSITIVE, TENSOR, kind, optional, whole
from attnc.frontend.values import Value
from attnc.ir.attention import Layer, PlainLayer
from attnc.ir.recurrent import Convolve, Recur

LIBRARY = Library()

_LAYER = kind("one of the decoder's `layers`", lambda v: isinstance(v, Layer | PlainLayer))


@LIBRARY.function("layer", "x", "name", "taps", bias=False)
def convolve(call: Call) -> Value:
    layer, x = call.get("layer", _LAYER), call.get("x", TENSOR)
    weight = named_part(call, "weight", x.width, 1, call.get("taps", whole(2, limits.TAPS)))
    bias = named_part(call, "bias", x.width) if call.get("bias", FLAG) else None
    return make(call, Convolve(layer.index, weight, bias), x.width, x)


@LIBRARY.function("layer", "query", "key", "value", "decay", rate=None, key_heads=None, scale=1)
def recur(call: Call) -> Value:
    query, key, value, decay = (call.get(n, TENSOR) for n in ("query", "key", "value", "decay"))
    rate, heads = call.get("rate", optional(TENSOR)), decay.width
    key_heads = call.get("key_heads", optional(COUNT)) or heads
    counted = "`decay` has one number for each head"
    if heads > limits.HEADS:
        message = f"a recurrence has at most {limits.HEADS} heads, not {heads}"
        raise error(message, call.at("decay"), counted)
    if heads % key_heads:
        raise error(f"{key_heads} key heads do not divide {heads} heads", call.at("key_heads"))
    for name, tensor, count in (("key", key, key_heads), ("value", value, heads)):
        if tensor.width % count or tensor.width // count > limits.HEAD_DIM:
            message = (
                f"`{name}` has width {tensor.width}, which is not {count} heads "
                f"of at most {limits.HEAD_DIM}"
            )
            raise error(message, call.at(name), counted)
    for name, given, other, like in (("query", query, "key", key), ("rate", rate, "decay", decay)):
        if given and given.width != like.width:
            message = f"`{name}` has width {given.width}, but `{other}` has {like.width}"
            raise error(message, call.at(name))
    op = Recur(
        layer=call.get("layer", _LAYER).index,
        heads=heads,
        key_heads=key_heads,
        key_dim=key.width // key_heads,
        value_dim=value.width // heads,
        scale=float(call.get("scale", POSITIVE)),
        delta=rate is not None,
    )
    return make(call, op, value.width, query, key, value, decay, *filter(None, [rate]))
