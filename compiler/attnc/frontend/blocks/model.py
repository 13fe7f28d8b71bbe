"""The `model` block to a checked model."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from attnc import limits
from attnc.diagnostics import Span, error
from attnc.frontend.blocks import placeholders
from attnc.frontend.blocks.adapters import read_adapters
from attnc.frontend.blocks.fields import Fields
from attnc.frontend.blocks.soundness import problems
from attnc.frontend.evaluator import Evaluator
from attnc.frontend.kinds import (
    COUNT,
    IGNORED,
    INDEX,
    PLACE,
    TEXT,
    TOKENS,
    Given,
    instance,
    kind,
    list_of,
)
from attnc.frontend.modules import File
from attnc.frontend.trace import Trace
from attnc.frontend.values import Borrow, Decoder, Function
from attnc.ir.attention import Group, Layer, PlainLayer
from attnc.ir.model import Checkpoint, Media, Model
from attnc.options import Options

_LAYERS = list_of(
    "a list of attention groups and texts",
    kind("a group or a text", lambda v: isinstance(v, Group | Borrow | str)),
)
_DECODER = kind("a decoder, or its `forward` function", lambda v: isinstance(v, Decoder | Function))


def read_model(
    evaluator: Evaluator, spec: File, folder: Path, options: Options, text_only: bool = False
) -> tuple[Model, Mapping[str, Span]]:
    blocks = spec.module.blocks("model")
    if not blocks:
        hint = "add `model { decoder = ..., layers = ... }`, or start from `attnc init CHECKPOINT`"
        raise error(f"{spec.name} has no `model` block", hint=hint)
    fields = Fields(evaluator, spec, blocks[0])
    layers = fields.read("layers", _layers)
    decoder = fields.get("decoder", _DECODER)
    media = fields.get("media", instance("a `media(...)`", Media))
    positions = fields.get("positions", COUNT)
    stop_tokens = fields.get("stop_tokens", TOKENS) or ()
    pad_token = fields.get("pad_token", INDEX)
    ignored = fields.get("ignore", IGNORED) or ()
    taken = {encoder.token for encoder in media.encoders} if media else set()
    refused = {*(fields.get("placeholders", TOKENS) or ())} - taken
    renames = media.renames if media else ()
    if text_only and media:
        refused |= placeholders.in_prompts(media)
        ignored, media = (*ignored, *placeholders.unused(media)), None
    layers = layers and placeholders.without_blocks(layers, refused)
    checkpoint = _checkpoint(fields, folder, options)
    adapter, switchable = read_adapters(fields, folder, options)
    if layers and decoder:
        decoder = decoder if isinstance(decoder, Decoder) else Decoder(decoder)
        span, trace = fields.spans["decoder"], Trace(levels=media.image.levels if media else 0)
        with fields.gathering(), evaluator.tracing(trace), evaluator.inside(decoder.context):
            tokens = evaluator.input("tokens", 0, span)
            logits = evaluator.apply(decoder.forward, [tokens, layers], span)
            model = Model(
                layers=layers,
                decoder=trace.program(Given(logits, span), "the decoder"),
                media=media,
                positions=positions,
                checkpoint=checkpoint,
                stop_tokens=stop_tokens,
                ignored=(*decoder.ignored, *ignored),
                renames=(*decoder.renames, *renames),
                span=blocks[0].name.span,
                pad_token=pad_token,
                no_f16=decoder.no_f16,
                refused=tuple(sorted(refused)),
                adapter=adapter,
                switchable=switchable,
            )
            fields.errors += problems(model, trace.places, fields.spans, evaluator.shrink)
    fields.stop_if_any()
    return model, {name: span for name, span in fields.spans.items() if name == "positions"}


def _layers(given: Given, what: str) -> tuple[Layer | PlainLayer, ...]:
    if isinstance(given.value, Group):
        hint = f"write `repeat({given.value.name}, n)` for n such layers"
        raise error(f"{what} must be a list of attention groups, not one", given.span, hint)
    items = _LAYERS.take(given, what)
    if not 1 <= len(items) <= limits.LAYERS:
        raise error(f"a model has 1 to {limits.LAYERS} layers, not {len(items)}", given.span)
    layers: list[Layer | PlainLayer] = []
    owners: dict[Group, int] = {}
    named: dict[str, Group] = {}
    for index, item in enumerate(items):
        if isinstance(item, str):
            layers.append(PlainLayer(index, item))
            continue
        group = item.group if isinstance(item, Borrow) else item
        if named.setdefault(group.name, group) is not group:
            note = f"the other is at {named[group.name].span}"
            message = f"the model uses two groups named `{group.name}`"
            raise error(message, group.span, "rename one", [note])
        if item is group:
            owners[group] = index
        elif group not in owners:
            message = (
                f"layer {index} borrows a cache, but no `{group.name}` layer before it has one"
            )
            raise error(message, given.span)
        layers.append(Layer(index, group, None if item is group else owners[group]))
    return tuple(layers)


def _checkpoint(fields: Fields, folder: Path, options: Options) -> Checkpoint | None:
    location, revision = fields.get("weights", PLACE), fields.get("revision", TEXT)
    if revision is not None and "weights" not in fields.spans:
        fields.errors.append(error("`revision` needs `weights`", fields.spans["revision"]))
    if (override := options.get("weights")) is not None:
        chosen = os.fspath(override)
        return Checkpoint(chosen, revision if chosen == location else None, Path.cwd(), None)
    return Checkpoint(location, revision, folder, fields.spans["weights"]) if location else None
