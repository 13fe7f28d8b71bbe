"""Weights that are `(code - zero) * scale`, with a zero and a scale for each group of inputs."""

from __future__ import annotations

import hashlib
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from attnc.checkpoints.computed import Computed, like
from attnc.checkpoints.formats.coded import Coded, Floats, Parts, inconsistent
from attnc.checkpoints.formats.scheme import Scheme
from attnc.checkpoints.shards import Entry
from attnc.ir.kept import BITS, BLOCKS, Kept
from attnc.options import DTYPES, choose

Bytes = NDArray[np.uint8]
Field = Literal["codes", "scales", "zeros"]
FIELDS: tuple[Field, ...] = ("codes", "scales", "zeros")


@dataclass(frozen=True)
class Integers(Coded):
    """`groups` has each column's group, in a format that may scatter them: act-order."""

    bits: int
    group: int
    codes: Entry
    scales: Entry
    zeros: Entry | None
    groups: Entry | None

    @abstractmethod
    def code_rows(self, first: int, last: int) -> Bytes:
        """Unsigned. Two 4-bit codes share a byte, the first in its low half."""

    @abstractmethod
    def scale_rows(self, first: int, last: int) -> NDArray[Any]:
        """One for each group."""

    @abstractmethod
    def zero_rows(self, first: int, last: int) -> Bytes:
        """One for each group, each in a byte of its own."""

    @property
    def middle(self) -> int:
        return 1 << self.bits - 1

    def is_symmetric(self) -> bool:
        return self.zeros is None or bool((self.zero_rows(0, self.size[0]) == self.middle).all())

    def order(self) -> NDArray[np.intp] | None:
        """The columns, group after group, unless that is how they lie."""
        if self.groups is None:
            return None
        groups, plain = self.groups.whole(), np.arange(self.size[1]) // self.group
        if np.array_equal(groups, plain):
            return None
        order = np.argsort(groups, kind="stable")
        if not np.array_equal(groups[order], plain):
            reason = f"`{self.groups.name}` does not put {self.group} columns in each group"
            raise inconsistent(self.name, reason)
        return order

    def kept(self) -> Kept | None:
        """None if the groups cannot be cut into the kernels' blocks."""
        fitting = [block for block in BLOCKS if self.group % block == 0]
        if not fitting and self.group < self.size[1]:
            return None
        order, scales = self.order(), choose("dtype", self.scales.dtype, DTYPES)
        digest = None if order is None else hashlib.sha256(order.tobytes()).hexdigest()
        return Kept(self.bits, (*fitting, 32)[0], self.is_symmetric(), scales, digest)

    def decode(self, first: int, last: int) -> Floats:
        columns = self.size[1]
        groups = np.arange(columns) // self.group
        if (order := self.order()) is not None:
            groups[order] = groups.copy()
        values = unpacked(self.code_rows(first, last), self.bits)[:, :columns].astype(np.float32)
        values -= self.zero_rows(first, last).take(groups, axis=1)
        values *= self.scale_rows(first, last).astype(np.float32).take(groups, axis=1)
        return values


@dataclass(frozen=True)
class InBlocks(Computed):
    """A matrix's codes, scales or zeros as the operators read them, with a row for each output."""

    of: Integers
    field: Field
    block: int

    def scattered(self, transposed: bool) -> bool:
        return self.of.scattered(transposed)

    def own_rows(self, first: int, last: int, transposed: bool) -> NDArray[Any]:
        of, starts = self.of, np.arange(0, self.of.size[1], self.block)
        if self.field == "scales":
            return of.scale_rows(first, last).astype(np.float32).take(starts // of.group, axis=1)
        if self.field == "zeros":
            return packed(of.zero_rows(first, last).take(starts // of.group, axis=1), of.bits)
        codes, order = of.code_rows(first, last), of.order()
        if order is not None:
            codes = packed(unpacked(codes, of.bits).take(order, axis=1), of.bits)
        width = len(starts) * self.block * of.bits // 8
        return np.pad(codes[:, :width], ((0, 0), (0, max(width - codes.shape[1], 0))))


def in_blocks(entry: Entry, field: Field, block: int) -> Entry:
    assert isinstance(entry, Integers)
    return InBlocks(*like(entry, entry.shape), entry, field, block)


def kept_together(entries: Iterable[Entry], fused: int) -> Kept | None:
    """How a stack's matrices are held as one. Each run of `fused` shares an input, so an order."""
    each = [entry.kept() if isinstance(entry, Integers) else None for entry in entries]
    known = [kept for kept in each if kept]
    if len(known) < len(each) or len({(kept.bits, kept.scales) for kept in known}) != 1:
        return None
    if any(kept.order != known[index - index % fused].order for index, kept in enumerate(known)):
        return None
    return replace(
        known[0],
        block=min(kept.block for kept in known),
        symmetric=all(kept.symmetric for kept in known),
        order=next((kept.order for kept in known if kept.order), None),
    )


def unpacked(words: NDArray[Any], bits: int) -> Bytes:
    """A byte for each code in rows of little-endian words."""
    pairs = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return pairs
    wide = pairs.astype("<u2")
    codes: Bytes = ((wide | wide << 4) & 0x0F0F).view(np.uint8)
    return codes


def packed(codes: Bytes, bits: int) -> Bytes:
    if bits == 8:
        return codes
    pairs = codes[:, ::2].copy()
    pairs[:, : codes.shape[1] // 2] |= codes[:, 1::2] << 4
    return pairs


def require_bits(scheme: Scheme, label: str, bits: int) -> int:
    if bits not in BITS:
        raise scheme.unsupported(f"{label} in {bits} bits, only in 4 and 8")
    return bits


def group_of(parts: Parts, columns: int, count: int, stated: Iterable[int]) -> int:
    """The length of `count` groups, among those that the config states. -1 is a whole row."""
    stated = sorted(set(stated))
    lengths = {length if 0 < length < columns else columns for length in stated}
    fitting = [length for length in lengths if -(-columns // length) == count]
    if not fitting:
        sizes = " or ".join(map(str, stated))
        reason = f"it has {count} groups in {columns} columns, and the config's size is {sizes}"
        raise parts.inconsistent(reason)
    return min(fitting)
