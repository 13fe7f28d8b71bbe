"""FP8: a byte for each weight, and a scale for each block, each row or the whole matrix."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnc.checkpoints.computed import like
from attnc.checkpoints.formats.coded import Coded, Floats, Parts
from attnc.checkpoints.formats.compressed import weight_groups
from attnc.checkpoints.formats.scheme import Scheme
from attnc.checkpoints.shards import FLOATS, Entry

CODES = {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
_BYTE_FLOATS = CODES | {"F8_E8M0": "float8_e8m0fnu"}


@dataclass(frozen=True)
class Fp8(Coded):
    """The last block of each axis may be short."""

    codes: Entry
    scales: Entry
    block: tuple[int, int]

    @property
    def label(self) -> str:
        return "FP8"

    def decode(self, first: int, last: int) -> Floats:
        (rows, columns), (height, width) = self.size, self.block
        top, bottom = first // height, -(-last // height)
        scales = widened(self.scales.rows(self.scales.shape[0], top, bottom), self.scales.dtype)
        values = widened(self.codes.rows(rows, first, last), self.codes.dtype)
        values *= scales.repeat(width, axis=1)[np.arange(first, last) // height - top, :columns]
        return values


def widened(numbers: NDArray[Any], dtype: str) -> Floats:
    return _values(dtype).take(numbers) if dtype in _BYTE_FLOATS else numbers.astype(np.float32)


@functools.cache
def _values(dtype: str) -> Floats:
    import ml_dtypes

    codes = np.arange(256, dtype=np.uint8).view(getattr(ml_dtypes, _BYTE_FLOATS[dtype]))
    return np.asarray(codes, np.float32)


def read(parts: Parts, scheme: Scheme) -> Fp8:
    """Despite its name, `_scale_inv` multiplies too."""
    codes = parts.take("", CODES)
    if len(codes.shape) not in (2, 3):
        raise parts.inconsistent(f"it is {list(codes.shape)}, which is no matrix")
    ending = "_scale" if parts.has("_scale") or scheme.method != "fp8" else "_scale_inv"
    scales = parts.take(ending, [*FLOATS, "F8_E8M0"])
    shape = (*scales.shape, 1, 1, 1)[: max(len(codes.shape), len(scales.shape))]
    *stacked, rows, columns = codes.shape
    if len(shape) == len(codes.shape) and list(shape[:-2]) in (stacked, [1]):
        for height, width in _blocks(scheme, rows, columns):
            if shape[-2:] == (-(-rows // height), -(-columns // width)):
                scales = replace(scales, shape=shape)
                return Fp8(*like(codes, codes.shape), codes, scales, (height, width))
    shapes = f"it is {list(codes.shape)}, and `{scales.name}` is {list(scales.shape)}"
    raise parts.inconsistent(f"{shapes}, which the config's blocks do not give")


def _blocks(scheme: Scheme, rows: int, columns: int) -> Iterator[tuple[int, int]]:
    if block := scheme.block("weight_block_size"):
        yield block
        return
    for section in weight_groups(scheme):
        if block := section.block("block_structure"):
            yield block
        if (group := section.whole("group_size", -1)) > 0:
            yield 1, group
    yield from ((rows, columns), (1, columns), (rows, 1))
