"""What must hold of a whole model, which no single built-in can see."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import zip_longest

from attnc.diagnostics import AttncError, Span, error
from attnc.ir import masks
from attnc.ir.index_ranges import computed_lookups
from attnc.ir.indices import are_tokens
from attnc.ir.model import Model
from attnc.ir.patches import PatchGrid
from attnc.ir.program import Attend, Input, Lookup, Slice, Tensor, Weight, WithMedia
from attnc.ir.recurrent import Recur


def problems(
    model: Model, places: Mapping[Tensor, Span], spans: Mapping[str, Span], shrunk: bool
) -> list[AttncError]:
    """`places` says where each of the decoder's tensors was made, `spans` where each field is."""
    found = [
        next(_shapes(model), None),
        next(_order(model, places, spans["decoder"]), None),
        next(_repeated_states(model, places), None),
        *_media(model, places, spans),
        *_rotations(model),
        *_vocabulary(model, places),
        next(_computed_indices(model, places), None),
        *(() if shrunk else _token_ids(model, spans)),
    ]
    return [problem for problem in found if problem]


def _shapes(model: Model) -> Iterator[AttncError]:
    seen: dict[str, Weight] = {}
    for weight in model.weights:
        first = seen.setdefault(weight.name, weight)
        if first is not weight:
            yield error(
                f"`{weight.name}` is used with the shapes {list(first.shape)} and "
                f"{list(weight.shape)}",
                weight.origin,
                "if these are different tensors, give each its own name or `within` scope",
                [f"the first use is at {first.origin}"],
            )


def _order(model: Model, places: Mapping[Tensor, Span], span: Span) -> Iterator[AttncError]:
    steps = [(t.op.layer, t) for t in model.decoder.tensors if isinstance(t.op, Attend)]
    attending = {layer for layer, _ in steps}
    for layer in model.attending:
        if layer not in attending:
            hint = "call `attend` for every layer, and use its result"
            yield error(f"layer {layer.index}'s attention does not reach the logits", span, hint)
    for expected, (layer, tensor) in zip_longest(model.attending, steps):
        if expected is None or layer.index < expected.index:
            yield error(f"layer {layer.index} attends twice", places[tensor])
        elif layer != expected:
            message = f"layer {layer.index} attends before layer {expected.index}"
            yield error(message, places[tensor])


def _repeated_states(model: Model, places: Mapping[Tensor, Span]) -> Iterator[AttncError]:
    layers = set()
    for tensor in model.decoder.tensors:
        if isinstance(tensor.op, Recur):
            if tensor.op.layer in layers:
                message = f"layer {tensor.op.layer} uses `recur` twice"
                yield error(message, places[tensor], "`concat` joins the inputs of two")
            layers.add(tensor.op.layer)


def _media(
    model: Model, places: Mapping[Tensor, Span], spans: Mapping[str, Span]
) -> Iterator[AttncError]:
    if not model.media:
        return
    tensors = model.decoder.tensors
    joins = [tensor for tensor in tensors if isinstance(tensor.op, WithMedia)]
    if len(joins) != 1:
        message = f"a decoder with media must use `with_media` once, not {len(joins)} times"
        yield error(message, spans["media"], "apply it to the token embeddings")
        return
    (join,) = joins
    early = any(tensor.op.states for tensor in tensors[: tensors.index(join)])
    if early or any(t.op == Input("positions") for t in model.decoder.ancestors(join)):
        message = "`with_media` must come before any `attend`, and before positions are added"
        yield error(message, places[join])
    for name, encoder in (("image", model.media.image), ("audio", model.media.audio)):
        if encoder and (width := encoder.program.result.width) != join.width:
            own, wanted = width // encoder.levels, join.inputs[0].width
            message = f"the {name} encoder gives width {own}, but embeddings have {wanted}"
            yield error(message, spans["media"])
    if (levels := model.media.image.levels) > 1:
        used = {
            t.op.start // t.width for t in tensors if isinstance(t.op, Slice) and join in t.inputs
        }
        if unused := min(set(range(levels)) - used, default=None):
            message = f"the decoder does not use level {unused} of the encoder's features"
            yield error(message, spans["media"], f"call `add_media(x, {unused})` where it enters")


def _rotations(model: Model) -> Iterator[AttncError]:
    gridded = not model.media or isinstance(model.media.image.layout, PatchGrid)
    for group in model.groups:
        if group.rope and group.rope.parts > 1:
            yield error("only an encoder's rotation can have `parts`", group.at("rope"))
        elif group.rope and group.rope.axes and not gridded:
            hint = "the runtime finds the rows and columns of an image's tokens in its grid"
            message = "a decoder's rotation with axes needs an encoder with `patch_grid` inputs"
            yield error(message, group.at("rope"), hint)


def _vocabulary(model: Model, places: Mapping[Tensor, Span]) -> Iterator[AttncError]:
    for tensor in model.decoder.tensors:
        if not isinstance(tensor.op, Lookup) or not are_tokens(tensor.inputs[0]):
            continue
        if (table := tensor.op.table).shape[0] < model.vocab:
            yield error(
                f"the decoder gives {model.vocab} logits, but `{table.name}` has rows for only "
                f"{table.shape[0]} tokens",
                places[tensor],
                "end the decoder in a `linear` whose width is the vocabulary or, if the table is "
                f"meant to be short, give every token a row, as in `tokens % {table.shape[0]}`",
            )
            return


def _computed_indices(model: Model, places: Mapping[Tensor, Span]) -> Iterator[AttncError]:
    """Planning bounds the capacity by those that come from positions."""
    for lookup in computed_lookups(model.decoder):
        if lookup.source is None:
            message = f"attnc cannot tell that these indices are rows of `{lookup.table}`"
            hint = "make them by arithmetic on numbers and the tokens, or numbers and the positions"
            yield error(message, places[lookup.tensor], hint)
        elif fault := lookup.first_fault(model.vocab if lookup.source == "tokens" else 1):
            message = f"{lookup.source.removesuffix('s')} {fault[0]} would read {fault[1]}"
            hint = "`%`, `min` and `max` keep indices in range, and numbers are exact up to 2 ** 24"
            yield error(message, places[lookup.tensor], hint)


def _token_ids(model: Model, spans: Mapping[str, Span]) -> Iterator[AttncError]:
    uses = [(token, spans["stop_tokens"]) for token in model.stop_tokens]
    uses += [(token, spans.get("placeholders") or spans["media"]) for token in model.refused]
    if model.pad_token is not None:
        uses.append((model.pad_token, spans["pad_token"]))
    uses += [(token, spans["media"]) for e in model.encoders for token in (e.token, *e.marker)]
    for group in model.groups:
        for name, formula in (("mask", group.mask), ("bias", group.bias)):
            runs = (b for b in masks.blocks_of(formula) if isinstance(b, masks.Runs))
            uses += [(token, group.at(name)) for blocks in runs for token in blocks.tokens]
    outside = {span: token for token, span in reversed(uses) if token >= model.vocab}
    for span, token in outside.items():
        yield error(f"token {token} is outside the vocabulary of {model.vocab}", span)
