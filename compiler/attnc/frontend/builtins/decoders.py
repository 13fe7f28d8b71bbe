"""The built-ins that make a decoder, and the encoders of images and audio."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from attnc import limits
from attnc.diagnostics import error
from attnc.frontend.calls import Call, Library
from attnc.frontend.kinds import (
    COUNT,
    FUNCTION,
    IGNORED,
    INDEX,
    PAIR,
    TEXT,
    Given,
    Kind,
    instance,
    kind,
    list_of,
    optional,
)
from attnc.frontend.trace import Trace
from attnc.frontend.values import Decoder, Medium, Record, Value, describe
from attnc.ir.model import Encoder, Media

LIBRARY = Library()


@LIBRARY.function("forward", ignore=(), renames=())
def decoder(call: Call) -> Value:
    inner = call.given["forward"].value
    if not isinstance(inner, Decoder):
        inner = Decoder(call.get("forward", FUNCTION), call.evaluator.context)
    renames = call.get("renames", list_of("a list of [prefix there, prefix here] pairs", PAIR))
    return replace(
        inner, ignored=inner.ignored + call.get("ignore", IGNORED), renames=inner.renames + renames
    )


@LIBRARY.function("genai_type", "image", audio=None)
def media(call: Call) -> Value:
    seen, heard = call.get("image", _medium("image")), call.get("audio", optional(_medium("audio")))
    if heard and heard.encoder.token == seen.encoder.token:
        raise error("images and audio need different placeholder tokens", call.span)
    return Media(call.get("genai_type", TEXT), seen.encoder, heard.encoder if heard else None)


def _medium(name: str) -> Kind[Medium]:
    return kind(f"an `{name}_encoder(...)`", lambda v: isinstance(v, Medium) and v.kind == name)


@LIBRARY.function("token", "width", "encode", "processor")
def image_encoder(call: Call) -> Value:
    inputs = {"pixels": call.get("width", COUNT), "patch_x": 0, "patch_y": 0}
    return Medium("image", _encoder(call, inputs))


@LIBRARY.function("token", "width", "encode", "processor")
def audio_encoder(call: Call) -> Value:
    return Medium("audio", _encoder(call, {"samples": call.get("width", COUNT)}))


def _encoder(call: Call, inputs: Mapping[str, int]) -> Encoder:
    evaluator, span = call.evaluator, call.at("encode")
    with evaluator.tracing(Trace()) as trace:
        arguments = [evaluator.input(name, width, span) for name, width in inputs.items()]
        result = evaluator.apply(call.get("encode", FUNCTION), arguments, span)
    program = trace.program(Given(result, span), "`encode`")
    if any(t.op.mixes_rows and t.inputs for t in program.tensors):
        raise error("an encoder cannot attend", span)
    processor = _json(call, call.get("processor", instance("a record", Record)), limits.NESTING)
    return Encoder(call.get("token", INDEX), call.get("width", COUNT), program, processor)


def _json(call: Call, value: Value, depth: int) -> Any:
    span = call.at("processor")
    call.evaluator.spend(1 + (len(value) if isinstance(value, str) else 0), span)
    if depth == 0:
        raise error(f"`processor` is nested more than {limits.NESTING} deep", span)
    if isinstance(value, Record):
        return {name: _json(call, item, depth - 1) for name, item in value.members.items()}
    if isinstance(value, tuple):
        return [_json(call, item, depth - 1) for item in value]
    if value is None or isinstance(value, int | float | str):
        return value
    raise error(f"`processor` becomes JSON, which cannot hold {describe(value)}", span)
