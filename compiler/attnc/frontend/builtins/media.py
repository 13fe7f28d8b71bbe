"""The built-ins that make the encoders of images and audio, and let their features in."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from attnc import limits
from attnc.diagnostics import Span, error
from attnc.frontend.builtins.tensors import elementwise, make
from attnc.frontend.calls import Call, Library
from attnc.frontend.kinds import (
    COUNT,
    FUNCTION,
    INDEX,
    INDICES,
    RENAMES,
    TENSOR,
    TEXT,
    TOKENS,
    Given,
    Kind,
    instance,
    kind,
    optional,
)
from attnc.frontend.trace import Trace
from attnc.frontend.values import Medium, Record, Value, describe
from attnc.ir import patches
from attnc.ir.indices import WithoutMedia
from attnc.ir.model import Encoder, Media
from attnc.ir.program import Input, Program, Slice, Tensor, WithMedia
from attnc.ir.runs import Concat

LIBRARY = Library()

_LAYOUT: Kind[patches.Layout] = kind(
    "`patch_list()`, `patch_grid(...)` or `whole_images(...)`",
    lambda value: isinstance(value, patches.Layout),
)


@LIBRARY.function("genai_type", "image", audio=None, renames=())
def media(call: Call) -> Value:
    seen, heard = call.get("image", _medium("image")), call.get("audio", optional(_medium("audio")))
    if heard and heard.encoder.token == seen.encoder.token:
        raise error("images and audio need different placeholder tokens", call.span)
    if heard and heard.encoder.levels != seen.encoder.levels:
        raise error("images and audio need the same number of levels of features", call.span)
    audio = heard.encoder if heard else None
    return Media(call.get("genai_type", TEXT), seen.encoder, audio, call.get("renames", RENAMES))


def _medium(name: str) -> Kind[Medium]:
    return kind(f"an `{name}_encoder(...)`", lambda v: isinstance(v, Medium) and v.kind == name)


@LIBRARY.function("token", "width", "encode", processor=None, inputs=None, marker=None)
def image_encoder(call: Call) -> Value:
    width = call.get("width", COUNT)
    encoder = _encoder(call, {"pixels": width, "patch_x": 0, "patch_y": 0})
    layout = call.get("inputs", optional(_LAYOUT)) or patches.PatchList()
    marker = call.get("marker", optional(TOKENS)) or ()
    if not isinstance(layout, patches.PatchList) and width % layout.patch**2:
        message = f"`width` is {width}, which is no multiple of a patch's {layout.patch**2} pixels"
        raise error(message, call.at("width"))
    if isinstance(layout, patches.WholeImages) and layout.side // layout.patch % encoder.merge:
        count = layout.side // layout.patch
        message = f"squares of {encoder.merge} patches do not fill a side of {count} patches"
        raise error(message, call.at("inputs"))
    if isinstance(layout, patches.PatchGrid):
        if layout.merge != encoder.merge:
            message = f"`merge` is {layout.merge}, but a token has {encoder.merge} patches a side"
            raise error(message, call.at("inputs"))
        if marker[1:2] != (encoder.token,):
            hint = "write `marker = [start, placeholder, end]`"
            raise error("`patch_grid` needs the tokens around an image", call.at("marker"), hint)
    return Medium("image", replace(encoder, layout=layout, marker=marker))


@LIBRARY.function("token", "width", "encode", "processor")
def audio_encoder(call: Call) -> Value:
    return Medium("audio", _encoder(call, {"samples": call.get("width", COUNT)}))


@LIBRARY.function("x")
def with_media(call: Call) -> Value:
    x, trace = call.get("x", TENSOR), call.evaluator.trace
    if not trace or not trace.levels:
        return x
    join = trace.features = make(call, WithMedia(), trace.levels * x.width, x)
    return join if trace.levels == 1 else make(call, Slice(0), x.width, join)


@LIBRARY.function("x", "level")
def add_media(call: Call) -> Value:
    x, level, trace = call.get("x", TENSOR), call.get("level", COUNT), call.evaluator.trace
    if not trace or level >= trace.levels:
        return x
    if not trace.features:
        raise error("`add_media` must come after `with_media`", call.span)
    width = trace.features.width // trace.levels
    features = Given(make(call, Slice(level * width), width, trace.features), call.span)
    return elementwise(call.evaluator, "+", call.given["x"], features, call.span)


@LIBRARY.function("tokens", "token")
def without_media(call: Call) -> Value:
    tokens, trace = call.get("tokens", INDICES), call.evaluator.trace
    if tokens.op != Input("tokens"):
        raise error("`without_media` takes the decoder's tokens", call.at("tokens"))
    op = WithoutMedia(call.get("token", INDEX))
    return make(call, op, 0, tokens) if trace and trace.levels else tokens


def _encoder(call: Call, inputs: Mapping[str, int]) -> Encoder:
    evaluator, span = call.evaluator, call.at("encode")
    with evaluator.tracing(Trace()) as trace:
        arguments = [evaluator.input(name, width, span) for name, width in inputs.items()]
        result = evaluator.apply(call.get("encode", FUNCTION), arguments, span)
        items = result if isinstance(result, tuple) and result else (result,)
        levels = [TENSOR.take(Given(item, span), "the result of `encode`") for item in items]
        if len({level.width for level in levels}) > 1:
            raise error("the levels that `encode` gives differ in width", span)
        width = len(levels) * levels[0].width
        result = make(call, Concat(1), width, *levels) if levels[1:] else levels[0]
    program = trace.program(Given(result, span), "`encode`")
    if any(tensor.op.states for tensor in program.tensors):
        hint = "in an image encoder, give `attend` an attention group in the place of a layer"
        raise error("an encoder cannot use a layer's cache or state", span, hint)
    _check_rows(program, trace.places)
    record = call.get("processor", optional(instance("a record", Record)))
    processor = _json(call, record, limits.NESTING) if record else {}
    token, width = call.get("token", INDEX), call.get("width", COUNT)
    return Encoder(token, width, program, processor, levels=len(levels))


def _check_rows(program: Program, places: Mapping[Tensor, Span]) -> None:
    sides = patches.sides(program)
    for tensor in program.tensors:
        if len(found := sorted({sides[x] for x in tensor.inputs if x.has_rows})) > 1:
            message = f"this mixes rows of {found[0] ** 2} and of {found[1] ** 2} patches"
            raise error(message, places[tensor], "merge or pool both sides alike")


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
