"""The built-ins for an image's patches, and for positions with several axes."""

from __future__ import annotations

from dataclasses import replace

from attnc.diagnostics import error
from attnc.frontend.builtins.tensors import make
from attnc.frontend.calls import Call, Library
from attnc.frontend.kinds import COUNT, INDICES, TENSOR, Given, instance, kind, list_of
from attnc.frontend.values import Value
from attnc.ir import patches, runs
from attnc.ir.attention import AXES, Rotation
from attnc.ir.program import Tensor

LIBRARY = Library()

_AXES = list_of('a list of "t", "y" and "x"', kind("an axis", lambda value: value in AXES))


@LIBRARY.function()
def patch_list(call: Call) -> Value:
    return patches.PatchList()


@LIBRARY.function("patch", merge=1)
def patch_grid(call: Call) -> Value:
    return patches.PatchGrid(call.get("patch", COUNT), call.get("merge", COUNT))


@LIBRARY.function("side", "patch")
def whole_images(call: Call) -> Value:
    side, patch = call.get("side", COUNT), call.get("patch", COUNT)
    if side % patch:
        raise error(f"patches of {patch} pixels do not fill a side of {side}", call.span)
    return patches.WholeImages(side, patch)


@LIBRARY.function("x", "side")
def merge_patches(call: Call) -> Value:
    return _merged(call, mean=False)


@LIBRARY.function("x", "side")
def pool_patches(call: Call) -> Value:
    return _merged(call, mean=True)


def _merged(call: Call, *, mean: bool) -> Tensor:
    x, side, trace = call.get("x", TENSOR), call.get("side", COUNT), call.evaluator.trace
    if not trace or not trace.of_patches:
        raise error(f"`{call.name}` works only in an image encoder", call.span)
    width = COUNT.take(Given(x.width * (1 if mean else side**2), call.span), "the merged width")
    return x if side == 1 else make(call, patches.Merge(side, mean), width, x)


@LIBRARY.function("coordinate")
def extent(call: Call) -> Value:
    if (coordinate := call.get("coordinate", INDICES)).op not in patches.COORDINATES:
        raise error("`extent` takes an image encoder's `x` or `y`", call.at("coordinate"))
    return make(call, runs.Numbers(), 1, make(call, patches.Extent(), 0, coordinate))


@LIBRARY.function("indices")
def number(call: Call) -> Value:
    return make(call, runs.Numbers(), 1, call.get("indices", INDICES))


@LIBRARY.function("rotation", "axes", parts=1)
def with_axes(call: Call) -> Value:
    rotation, parts = (
        call.get("rotation", instance("a rotation", Rotation)),
        call.get("parts", COUNT),
    )
    if (pairs := len(rotation.frequencies)) % parts:
        raise error(f"{parts} parts do not divide {pairs} pairs", call.at("parts"))
    axes = (*map(AXES.index, call.get("axes", _AXES)), *[0] * pairs)[:pairs]
    return replace(rotation, axes=axes if any(axes) else (), parts=parts)
