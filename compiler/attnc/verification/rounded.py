"""A folder's own 4-bit matrices, read back for a reference to run.

Their rounding is by far the largest error of such a build, and would hide any other. Wider matrices
are left to the checkpoint. This shares no code with the quantiser or with emission.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path

import numpy as np

from attnc.ir.experts import Experts, Stack
from attnc.ir.model import Model
from attnc.ir.program import Linear, Weight
from attnc.runtime.initializers import stored_arrays
from attnc.runtime.session import Array

Read = Callable[[Weight], Array]

_NIBBLES = np.stack([np.arange(256) % 16, np.arange(256) // 16], axis=1).astype(np.float32)
_SHORTEST_8_BIT_BLOCK = 32
_ROWS_CHECKED = 64
# A weight lies within half a step of its code, but for the rounding of the step itself.
_HALF_A_STEP = 0.55
_UNROUNDED = 0.1  # of that, when only the scales have lost bits


@dataclass(frozen=True)
class _Matrix:
    """Some `rows` of one stored item. `blobs` are flat, by their names after the colon."""

    blobs: Mapping[str, Array]
    height: int
    columns: int
    rows: Array
    transposed: bool

    def decoded(self, rows: Array) -> tuple[Array, Array]:
        """The values, and for each how far the checkpoint's own may lie from it."""
        codes, scales = (self._part(name, rows) for name in ("codes", "scales"))
        steps = scales.astype(np.float32)[..., None]
        codes = _NIBBLES.take(codes, axis=0).reshape(*scales.shape, -1)
        zeros: Array = np.array(8, np.float32)
        if "zeros" in self.blobs:
            unpacked = _NIBBLES.take(self._part("zeros", rows), axis=0)
            zeros = unpacked.reshape(len(rows), -1, 1)[:, : scales.shape[1]]
        values = ((codes - zeros) * steps).reshape(len(rows), -1)[:, : self.columns]
        if "spread" in self.blobs:
            values *= self.blobs["spread"].astype(np.float32)
        if "centre" in self.blobs:
            values += self.blobs["centre"].astype(np.float32)
        return values, codes

    def read(self, weight: Weight) -> Array:
        values = self.decoded(self.rows)[0]
        if (order := self._order(self.rows)) is not None:
            np.put_along_axis(values, order, values.copy(), axis=1)
        if not self.transposed:
            return values.reshape(weight.shape)
        return values.reshape(*weight.shape[:-2], weight.shape[-1], -1).swapaxes(-1, -2)

    def distance(self, own: Array) -> float:
        """How far the codes lie from a checkpoint's weight, as a share of what rounding allows."""
        some = np.linspace(0, len(self.rows) - 1, _ROWS_CHECKED).astype(int)
        own = own.swapaxes(-1, -2) if self.transposed else own
        wanted = own[np.unravel_index(some, own.shape[:-1])]
        if (order := self._order(self.rows[some])) is not None:
            wanted = np.take_along_axis(wanted, order, axis=1)
        values, codes = self.decoded(self.rows[some])
        steps = np.abs(self._part("scales", self.rows[some]).astype(np.float32))[..., None]
        steps = np.where(codes % 15 == 0, 8 * steps, _HALF_A_STEP * steps).reshape(len(some), -1)
        allowed = steps[:, : self.columns] * np.abs(self.blobs.get("spread", 1))
        allowed += 1e-6 * np.abs(wanted) + np.finfo(np.float32).tiny
        return float((np.abs(values - wanted) / allowed).max())

    def _order(self, rows: Array) -> Array | None:
        """With act-order, the checkpoint's column for each stored one. Experts have one each."""
        if "order" not in self.blobs:
            return None
        orders = self.blobs["order"].reshape(-1, self.columns)
        return np.asarray(orders[rows * len(orders) // self.height])

    def _part(self, name: str, rows: Array) -> Array:
        return np.asarray(self.blobs[name].reshape(self.height, -1)[rows])


@dataclass(frozen=True)
class Rounded:
    """`strays` names the 4-bit items that are not the checkpoint's weights, rounded.

    All are `kept` if the checkpoint was published with these codes.
    """

    matrices: Mapping[str, _Matrix]
    strays: tuple[str, ...]
    kept: bool = False

    def over(self, read: Read, base: Read | None = None) -> Read:
        """`read`, with the folder's rounding. If it merges an adapter that the folder keeps apart,
        `base` reads the weights without."""

        def rounded(weight: Weight) -> Array:
            if not (matrix := self.matrices.get(weight.name)):
                return read(weight)
            own = matrix.read(weight)
            return own + (read(weight) - base(weight)) if base else own

        return rounded


def read_rounded(graphs: Sequence[Path], model: Model, read: Read) -> Rounded:
    items: dict[str, dict[str, Array]] = defaultdict(dict)
    for name, array in stored_arrays(graphs).items():
        item, _, kind = name.partition(":")
        items[item][kind] = array
    ops = [tensor.op for program in model.programs for tensor in program.tensors]
    stacks = {s.weight.name: s for op in ops if isinstance(op, Experts) for s in op.stacks}
    flipped = {op.weight.name for op in ops if isinstance(op, Linear) and op.transposed}
    flipped |= {name for name, stack in stacks.items() if stack.transposed}
    weights = {weight.name: weight for weight in model.weights if len(weight.shape) > 1}

    matrices, strays, furthest = {}, [], 0.0
    for item, blobs in items.items():
        if "codes" not in blobs or "codes:residue" in blobs:  # a residue makes it 8 bits
            continue
        members = [weight for name, weight in weights.items() if _is_part(name, item.rstrip("'"))]
        widths = [weight.shape[-2 if weight.name in flipped else -1] for weight in members]
        heights = [math.prod(w.shape) // width for w, width in zip(members, widths, strict=True)]
        height, size = sum(heights), len(blobs["codes"])
        if members and size >= height * max(widths[0], _SHORTEST_8_BIT_BLOCK):
            continue
        if len({*widths}) != 1 or size % height or 2 * size < height * widths[0]:
            strays.append(item)
            continue
        for weight, end, own in zip(members, np.cumsum(heights), heights, strict=True):
            wanted = read(weight)
            possible = (
                _Matrix(blobs, height, widths[0], rows, weight.name in flipped)
                for rows in _orders(np.arange(end - own, end), stacks.get(weight.name))
            )
            distance, matrix = min(((m.distance(wanted), m) for m in possible), key=itemgetter(0))
            furthest = max(furthest, distance)
            if distance <= 1:
                matrices[weight.name] = matrix
            else:
                strays.append(weight.name)
    kept = bool(matrices) and not strays and furthest < _UNROUNDED
    return Rounded(matrices, tuple(strays), kept)


def _is_part(weight: str, item: str) -> bool:
    """`a.q+k.weight` holds `a.q.weight` and `a.k.weight`, and `a.q+b.c.k` two whole names."""
    words, choices = weight.split("."), [each.split("+") for each in item.split(".")]
    alike = len(words) == len(choices) and all(map(list.__contains__, choices, words))
    return alike or weight in item.split("+")


def _orders(rows: Array, stack: Stack | None) -> Iterator[Array]:
    """An expert's gate and up may alternate in only one of the checkpoint and the folder."""
    yield rows
    if stack and len(stack.each) == 2:
        halves = (stack.count, 2, -1) if stack.interleaved else (stack.count, -1, 2)
        yield rows.reshape(halves).swapaxes(1, 2).ravel()
