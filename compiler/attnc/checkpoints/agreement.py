"""Compares a spec with its checkpoint's `config.json`, in what tensor shapes cannot show.

The spec decides, so a difference is a warning. It is what a fine-tune with another RoPE base or
window would otherwise get wrong without a word. A spec that was written for another checkpoint
cannot have meant the difference, and is refused.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from attnc.diagnostics import AttncError, Diagnostic, Span, error, raise_together, warning
from attnc.frontend.families.draft import described
from attnc.ir.attention import Group, Rotation
from attnc.ir.experts import Experts
from attnc.ir.model import Encoder, Model
from attnc.ir.patches import AttendPatches, Merge
from attnc.ir.program import Activation, Constant, Norm, Program, Tensor
from attnc.ir.proofs import Budget, analyse
from attnc.ir.runs import Rotate

_HINT = "`attnc init` writes the spec of that config, and `attnc verify` tells which is right"
_CLOSE = 1e-4  # a spec may round a constant

Numbers = tuple[float, ...]


def disagreements(folder: Path, model: Model, capacity: int, *, strict: bool) -> list[Diagnostic]:
    """Nothing is said without a config, or for a `model_type` that no family reads."""
    config = folder / "config.json"
    if not config.is_file():
        return []
    try:
        if not (found := described(config, model.span.source)):
            return []
        theirs, unread = found
        differences = [*_in_groups(model, theirs, capacity), *_in_programs(model, theirs)]
        differences += _in_images(model, theirs)
    except AttncError as refusal:
        if strict:
            raise
        return [
            _doubt(refusal.diagnostics[0], "so the spec could not be compared with config.json")
        ]
    if strict:
        hint = (
            "write its spec with `attnc init`, or if you mean this, name it in the spec's `weights`"
        )
        raise_together(
            [error(f"{d} the checkpoint's config.json", at, hint) for d, at in differences]
        )
    return [
        *(_doubt(key, "so the comparison with config.json leaves it out") for key in unread),
        *(warning(f"{what} the checkpoint's config.json", at, _HINT) for what, at in differences),
    ]


def _doubt(refusal: Diagnostic, note: str) -> Diagnostic:
    hint = "`attnc verify` tells whether the model is right"
    return replace(refusal, span=None, level="warning", notes=(note,), hint=hint)


def _in_groups(ours: Model, theirs: Model, capacity: int) -> Iterator[tuple[str, Span | None]]:
    budget = Budget()
    pairs = zip(ours.attending, theirs.attending, strict=False)  # the tensors tell a wrong count
    firsts = {(mine.group, other.group): mine.index for mine, other in reversed([*pairs])}
    for (mine, other), index in sorted(firsts.items(), key=lambda item: item[1]):
        stated, expected = _fields(mine, capacity, budget), _fields(other, capacity, budget)
        for name in stated:
            if not _close(stated[name], expected[name]):
                yield f"layer {index}'s `{name}` differs from", mine.at(name)


def _fields(group: Group, capacity: int, budget: Budget) -> dict[str, Numbers]:
    reach = analyse(group.mask, group.heads, capacity, budget=budget).reach
    return _kernel_fields(group) | {"mask": (reach,)}


def _kernel_fields(group: Group) -> dict[str, Numbers]:
    return {
        "heads": (group.heads,),
        "scale": (group.scale,),
        "softcap": (group.softcap or 0,),
        "rope": _rope(group.rope or Rotation(())),
    }


def _in_programs(ours: Model, theirs: Model) -> Iterator[tuple[str, Span | None]]:
    for what in _in_settings(ours.decoder, theirs.decoder):
        yield f"the decoder {what}", ours.span
    if (active := _active(ours)) and (stated := _active(theirs)) and active != stated:
        yield "the number of active experts differs from", ours.span
    rotations = _rotations(ours)
    if not all(any(_close(own, other) for own in rotations) for other in _rotations(theirs)):
        yield "the decoder's RoPE differs from", ours.span


def _in_settings(ours: Program, theirs: Program) -> Iterator[str]:
    (activations, numbers), (wanted, expected) = _settings(ours), _settings(theirs)
    for name in sorted(wanted - activations):
        yield f"does not use `{name}`, the activation in"
    for number in sorted(expected):
        if not any(_close((number,), (own,)) for own in numbers):
            yield f"lacks the epsilon, scale or cap {number:g} of"


def _in_images(ours: Model, theirs: Model) -> Iterator[tuple[str, Span | None]]:
    """Nothing, for a spec that leaves the images out."""
    if not (ours.media and theirs.media):
        return
    own, stated = ours.media.image, theirs.media.image
    for mine, other in zip(own.groups, stated.groups, strict=False):
        for name, value in _kernel_fields(mine).items():
            if not _close(value, _kernel_fields(other)[name]):
                yield f"the image tower's `{name}` differs from", mine.at(name)
    for what in _in_settings(own.program, stated.program):
        yield f"the image tower {what}", ours.span
    expected = _image_fields(theirs, stated)
    for what, found in _image_fields(ours, own).items():
        if found != expected[what]:
            yield f"{what} from", ours.span


def _image_fields(model: Model, image: Encoder) -> dict[str, object]:
    rotations = (group.rope for group in (*model.groups, *image.groups) if group.rope)
    return {
        "the tokens that mark an image differ": (image.token, image.marker),
        "the number of patches in a token differs": image.merge,
        "the tower's layers that give features differ": _feature_depths(image),
        "the axes that RoPE follows in an image differ": {r.axes for r in rotations if r.axes},
        "whether an image's tokens see each other differs": bool(model.blocks),
    }


def _feature_depths(image: Encoder) -> list[int]:
    """How many attentions come before each merging of patches."""
    depths: dict[Tensor, int] = {}
    for tensor in image.program.tensors:
        before = max((depths[x] for x in tensor.inputs), default=0)
        depths[tensor] = before + isinstance(tensor.op, AttendPatches)
    return sorted(depth for tensor, depth in depths.items() if isinstance(tensor.op, Merge))


def _rotations(model: Model) -> set[Numbers]:
    return {_rope(t.op.rotation) for t in model.decoder.tensors if isinstance(t.op, Rotate)}


def _rope(rotation: Rotation) -> Numbers:
    return (*rotation.frequencies, rotation.scale, rotation.interleaved)


def _active(model: Model) -> set[int]:
    return {t.op.active for t in model.decoder.tensors if isinstance(t.op, Experts)}


def _settings(program: Program) -> tuple[set[str], set[float]]:
    """As sets, because a family written by hand may order its steps in another way."""
    ops = [tensor.op for tensor in program.tensors]
    ops += [step.op for op in ops if isinstance(op, Experts) for step in op.activate.tensors]
    constants = (op.value for op in ops if isinstance(op, Constant))
    numbers = {value for value in constants if isinstance(value, int | float)}
    numbers |= {op.eps for op in ops if isinstance(op, Norm)}
    return {op.name for op in ops if isinstance(op, Activation)}, numbers


def _close(one: Numbers, other: Numbers) -> bool:
    pairs = zip(one, other, strict=False)
    exact = all(isinstance(n, int) for n in (*one, *other))
    return len(one) == len(other) and all(
        math.isclose(a, b, rel_tol=0 if exact else _CLOSE) for a, b in pairs
    )
