"""The built-in that makes a decoder."""

from __future__ import annotations

from dataclasses import replace

from attnc.frontend.calls import Call, Library
from attnc.frontend.kinds import FUNCTION, IGNORED, RENAMES, TEXT, optional
from attnc.frontend.values import Decoder, Value

LIBRARY = Library()


@LIBRARY.function("forward", ignore=(), renames=(), no_f16=None)
def decoder(call: Call) -> Value:
    inner = call.given["forward"].value
    if not isinstance(inner, Decoder):
        inner = Decoder(call.get("forward", FUNCTION), call.evaluator.context)
    renames = call.get("renames", RENAMES)
    return replace(
        inner,
        ignored=inner.ignored + call.get("ignore", IGNORED),
        renames=inner.renames + renames,
        no_f16=call.get("no_f16", optional(TEXT)) or inner.no_f16,
    )
