"""What a model leaves out when it does not take some medium."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from glob import escape

from attnc.ir import masks
from attnc.ir.attention import Layer, PlainLayer
from attnc.ir.model import Ignored, Media
from attnc.ir.program import weights_of

_NOTE = "This is the text decoder alone: `text_only` leaves the encoders out."


def without_blocks(
    layers: Sequence[Layer | PlainLayer], refused: Collection[int]
) -> tuple[Layer | PlainLayer, ...]:
    """The layers, with no mask that speaks of blocks whose every token is refused."""
    groups = {
        group: replace(group, mask=mask)
        for group in {layer.group for layer in layers if isinstance(layer, Layer)}
        if (mask := _without(group.mask, refused)) != group.mask
    }
    return tuple(
        replace(x, group=groups.get(x.group, x.group)) if isinstance(x, Layer) else x
        for x in layers
    )


def _without(mask: masks.Predicate, refused: Collection[int]) -> masks.Predicate:
    match mask:
        case masks.SameBlock(masks.Runs(tokens)) if set(tokens) <= set(refused):
            return masks.Truth(False)
        case masks.Not(operand):
            return masks.Not(_without(operand, refused))
        case masks.Logic(operator, left, right):
            sides = _without(left, refused), _without(right, refused)
            for one, other in (sides, sides[::-1]):
                if isinstance(one, masks.Truth):
                    return other if one.value == (operator == "and") else one
            return masks.Logic(operator, *sides)
    return mask


def in_prompts(media: Media) -> set[int]:
    """The placeholders, and any marker that holds none until a processor expands it."""
    bare = (each.marker for each in media.encoders if each.token not in each.marker)
    return {each.token for each in media.encoders}.union(*bare)


def unused(media: Media) -> tuple[Ignored, ...]:
    """The encoders' weights, for a model that leaves them out."""
    tensors = (tensor for encoder in media.encoders for tensor in encoder.program.tensors)
    return tuple(Ignored(escape(weight.name), _NOTE) for weight in weights_of(tensors))
