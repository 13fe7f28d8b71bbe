"""Running a decoder or an encoder on symbolic inputs, to find the program that it stands for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from attnc import limits
from attnc.diagnostics import Span, error
from attnc.meaning.calls import Call, Library
from attnc.meaning.kinds import (
    COUNT,
    FUNCTION,
    IGNORED,
    INDEX,
    PAIR,
    TENSOR,
    TEXT,
    Given,
    Kind,
    instance,
    kind,
    list_of,
    optional,
)
from attnc.meaning.model import Encoder, Media
from attnc.meaning.program import Attend, Program, Tensor, WithMedia
from attnc.meaning.values import Decoder, Medium, Record, Value, describe

LIBRARY = Library()


@dataclass
class Trace:
    """The tensors made so far, each with the place in a user's file that led to it."""

    takes_media: bool = False
    places: dict[Tensor, Span] = field(default_factory=dict)
    inputs: dict[str, Tensor] = field(default_factory=dict)

    def program(self, result: Given, what: str) -> Program:
        """Only what the result depends on."""
        needed = {TENSOR.take(result, f"the result of {what}")}
        tensors = []
        for tensor in reversed(self.places):
            if tensor in needed:
                needed.update(tensor.inputs)
                tensors.append(tensor)
        if len(tensors) < len(needed):
            raise error(f"{what} uses a tensor that does not come from its inputs", result.span)
        return Program(tuple(reversed(tensors)))


@LIBRARY.function("forward", ignore=(), renames=())
def decoder(call: Call) -> Value:
    return Decoder(
        call.get("forward", FUNCTION),
        call.evaluator.context,
        call.get("ignore", IGNORED),
        call.get("renames", list_of("a list of [prefix there, prefix here] pairs", PAIR)),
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
    if any(isinstance(tensor.op, Attend | WithMedia) for tensor in program.tensors):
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
