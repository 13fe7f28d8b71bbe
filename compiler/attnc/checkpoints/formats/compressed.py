"""compressed-tensors' integers: packed along the inputs, or a signed byte each."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnc.checkpoints.computed import like
from attnc.checkpoints.formats.coded import Parts
from attnc.checkpoints.formats.integers import Bytes, Integers, group_of, require_bits, unpacked
from attnc.checkpoints.formats.scheme import Scheme
from attnc.checkpoints.shards import FLOATS, Entry

_FORMATS = (
    *("pack-quantized", "int-quantized", "naive-quantized", "float-quantized"),
    *("nvfp4-pack-quantized", "mixed-precision", "dense"),
)


@dataclass(frozen=True)
class Compressed(Integers):
    """Packed zero points run along the outputs. One scale may serve the whole matrix."""

    @property
    def label(self) -> str:
        return f"{self.bits}-bit compressed-tensors"

    def code_rows(self, first: int, last: int) -> Bytes:
        return _unsigned(self.codes.rows(self.size[0], first, last))

    def scale_rows(self, first: int, last: int) -> NDArray[Any]:
        return self._of_groups(self.scales, first, last)

    def zero_rows(self, first: int, last: int) -> Bytes:
        if self.zeros is None:
            return np.full((last - first, self.scales.shape[1]), self.middle, np.uint8)
        if self.zeros.dtype == "I8":
            return self._of_groups(self.zeros, first, last).view(np.uint8) + np.uint8(self.middle)
        per = 32 // self.bits
        words = self.zeros.rows(self.zeros.shape[0], first // per, -(-last // per))
        return unpacked(words.T, self.bits).T[first % per :][: last - first]

    def _of_groups(self, entry: Entry, first: int, last: int) -> NDArray[Any]:
        if entry.shape[0] == 1:
            return entry.whole().repeat(last - first, axis=0)
        return entry.rows(self.size[0], first, last)


def weight_groups(scheme: Scheme) -> Iterator[Scheme]:
    """The settings for weights in each group of modules."""
    sections = (group.section("weights") for group in scheme.sections("config_groups"))
    return (section for section in sections if section.settings)


def check(scheme: Scheme) -> int | None:
    for section in (scheme, *scheme.sections("config_groups")):
        if (layout := section.word("format", "dense")) not in _FORMATS:
            raise scheme.unsupported(f"compressed-tensors' format `{layout}`")
    if (sparse := scheme.section("sparsity_config").word("format", "dense")) != "dense":
        raise scheme.unsupported(f"compressed-tensors' sparse format `{sparse}`")
    if scheme.section("transform_config").get("config_groups"):
        raise scheme.unsupported("compressed-tensors' `transform_config`")
    integers = [require_bits(scheme, "compressed-tensors", bits) for bits in _bits(scheme)]
    return min(integers, default=None)


def read(parts: Parts, scheme: Scheme) -> Compressed:
    if parts.has("weight_packed"):
        codes = parts.take("weight_packed", ["I32"], (None, None))
        rows, columns = parts.take("weight_shape", ["I64", "I32"], (2,)).whole().tolist()
        fitting = [b for b in _bits(scheme) if codes.shape == (rows, -(-columns * b // 32))]
        if not fitting:
            reason = f"`{codes.name}` does not hold [{rows}, {columns}] in the config's bits"
            raise parts.inconsistent(reason)
        bits = fitting[0]
    else:
        codes = parts.take("weight", ["I8"], (None, None))
        (rows, columns), bits = codes.shape, 8
    scales = _matrix(parts.take("weight_scale", FLOATS))
    parts.require(scales, (1, 1) if scales.shape[0] == 1 else (rows, None))
    sizes = (section.whole("group_size", -1) for section in weight_groups(scheme))
    group = group_of(parts, columns, scales.shape[1], sizes)
    zeros = groups = None
    all_asymmetric = not any(each.get("symmetric", True) for each in weight_groups(scheme))
    if all_asymmetric or parts.has("weight_zero_point"):
        zeros = _matrix(parts.take("weight_zero_point", ["I32", "I8"]))
        height = scales.shape[0] if zeros.dtype == "I8" else -(-rows * bits // 32)
        parts.require(zeros, (height, scales.shape[1]))
    all_scattered = all(each.word("actorder") == "group" for each in weight_groups(scheme))
    if all_scattered or parts.has("weight_g_idx"):
        groups = parts.take("weight_g_idx", ["I32", "I64"], (columns,))
    return Compressed(*like(codes, (rows, columns)), bits, group, codes, scales, zeros, groups)


def _bits(scheme: Scheme) -> list[int]:
    return [s.whole("num_bits", 8) for s in weight_groups(scheme) if s.word("type", "int") == "int"]


def _unsigned(codes: NDArray[Any]) -> Bytes:
    return codes.view(np.uint8) ^ np.uint8(128) if codes.dtype == np.int8 else codes.view(np.uint8)


def _matrix(entry: Entry) -> Entry:
    return replace(entry, shape=(1, 1)) if entry.shape in ((), (1,)) else entry
