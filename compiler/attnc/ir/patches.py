"""An image as rows of patches: how they arrive, and the operations that mix them."""

from __future__ import annotations

from dataclasses import dataclass

from attnc.ir.attention import Group
from attnc.ir.program import Input, Op, Program, Tensor

COORDINATES = Input("patch_x"), Input("patch_y")


@dataclass(frozen=True)
class PatchList:
    """Each image is a list of patches with their coordinates, padded with -1."""

    digest_name = "patch_list"


@dataclass(frozen=True)
class PatchGrid:
    """Each image is a grid's size and its patches, row by row in squares of `merge` a side."""

    digest_name = "patch_grid"
    patch: int
    merge: int


@dataclass(frozen=True)
class WholeImages:
    """Each image is [channels, side, side], and the graph cuts it into patches."""

    digest_name = "whole_images"
    side: int
    patch: int


Layout = PatchList | PatchGrid | WholeImages


class AcrossPatches(Op):
    """An operation that reads the other rows of the same image."""

    mixes_rows = True
    states = ()
    weights = ()


@dataclass(frozen=True)
class AttendPatches(AcrossPatches):
    """Inputs are Q, K and V before rotation. A mask's positions count the image's rows."""

    digest_name = "attend_patches"
    group: Group


@dataclass(frozen=True)
class Merge(AcrossPatches):
    """One row for each square of `side` rows a side, row by row: their mean, or all of them."""

    digest_name = "merge"
    side: int
    mean: bool


@dataclass(frozen=True)
class Extent(AcrossPatches):
    """How many columns or rows of patches the image has. Its input is the coordinate."""

    digest_name = "extent"


def sides(program: Program) -> dict[Tensor, int]:
    """For each tensor that has rows: the patches on a side of the square that a row stands for."""
    found: dict[Tensor, int] = {}
    for tensor in program.tensors:
        if tensor.has_rows:
            side = next((found[x] for x in tensor.inputs if x.has_rows), 1)
            found[tensor] = side * tensor.op.side if isinstance(tensor.op, Merge) else side
    return found
