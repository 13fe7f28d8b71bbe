"""GPTQ: codes packed along the inputs, in tensors that have a column for each output."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnc.checkpoints.computed import like
from attnc.checkpoints.formats.coded import Parts, inconsistent
from attnc.checkpoints.formats.integers import Bytes, Integers, group_of, require_bits, unpacked
from attnc.checkpoints.formats.scheme import Scheme
from attnc.checkpoints.shards import FLOATS, Entry

_ONES = {4: 0x11111111, 8: 0x01010101}


@dataclass(frozen=True)
class ByColumn(Integers):
    """What GPTQ and AWQ share."""

    by_output = True

    def scattered(self, transposed: bool) -> bool:
        return True

    def scale_rows(self, first: int, last: int) -> NDArray[Any]:
        return self.scales.columns(first, last).T

    def zero_rows(self, first: int, last: int) -> Bytes:
        assert self.zeros
        span, inner = self.words(first, last)
        return self.zeros_in(self.zeros.columns(*span))[:, inner].T

    def zeros_in(self, words: NDArray[Any]) -> Bytes:
        return unpacked(words, self.bits)

    def words(self, first: int, last: int) -> tuple[tuple[int, int], slice]:
        """The words that hold these outputs, and where the outputs are among their codes."""
        per = 32 // self.bits
        return (first // per, -(-last // per)), slice(first % per, first % per + last - first)


@dataclass(frozen=True)
class Gptq(ByColumn):
    """The first convention stores each zero point `less_one`.

    A zero point of 0 then `borrows` from the next in its word, if GPTQModel wrote the file.
    Other writers overwrite its neighbours or clamp it, and their readers disagree.
    """

    less_one: bool
    borrows: bool
    stated_symmetric: bool

    @property
    def label(self) -> str:
        return f"{self.bits}-bit GPTQ"

    def code_rows(self, first: int, last: int) -> Bytes:
        return np.ascontiguousarray(self.codes.columns(first, last).T).view(np.uint8)

    def zeros_in(self, words: NDArray[Any]) -> Bytes:
        ones = np.uint32(_ONES[self.bits] * self.less_one)
        zeros = unpacked(words.view("<u4") + ones, self.bits)
        if self.stated_symmetric and (zeros != self.middle).any():
            reason = "the config says `sym`, but its `checkpoint_format` gives other zero points"
            raise inconsistent(self.name, reason)
        if self.less_one and not self.borrows and not zeros.all():
            reason = "a zero point overflowed when it was saved; `gptq_v2` has no such fault"
            raise inconsistent(self.name, reason)
        return zeros


def check(scheme: Scheme) -> int:
    if (layout := _layout(scheme)) not in ("gptq", "gptq_v2"):
        raise scheme.unsupported(f"GPTQ in the `{layout}` layout")
    if scheme.get("rotation") or scheme.section("meta").get("rotation"):
        raise scheme.unsupported("GPTQ and a `rotation`")
    return min(require_bits(scheme, "GPTQ", bits) for bits in stated(scheme, "bits", 4))


def stated(scheme: Scheme, key: str, default: int) -> list[int]:
    """The usual value, and those that `dynamic` gives to some modules."""
    usual = scheme.whole(key, default)
    return [usual, *(section.whole(key, usual) for section in scheme.sections("dynamic"))]


def by_gptqmodel(scheme: Scheme) -> bool:
    return "gptqmodel" in str(scheme.section("meta").get("quantizer"))


def shared_parts(parts: Parts, scheme: Scheme) -> tuple[int, Entry, Entry]:
    """The bits, scales and zeros."""
    scales = parts.take("scales", FLOATS, (None, None))
    zeros = parts.take("qzeros", ["I32"], (scales.shape[0], None))
    choices = stated(scheme, "bits", 4)
    bits = next((b for b in choices if b * scales.shape[1] == 32 * zeros.shape[1]), choices[0])
    parts.require(zeros, (None, -(-scales.shape[1] * bits // 32)))
    return bits, scales, zeros


def read(parts: Parts, scheme: Scheme) -> Gptq:
    bits, scales, zeros = shared_parts(parts, scheme)
    codes = parts.take("qweight", ["I32"], (None, scales.shape[1]))
    columns = codes.shape[0] * 32 // bits
    group = group_of(parts, columns, scales.shape[0], stated(scheme, "group_size", 128))
    scattered = parts.has("g_idx") or (scheme.get("desc_act") and not scheme.get("static_groups"))
    sections = (scheme, *scheme.sections("dynamic"))
    return Gptq(
        *like(codes, (scales.shape[1], columns)),
        *(bits, group, codes, scales, zeros),
        parts.take("g_idx", ["I32", "I64"], (columns,)) if scattered else None,
        less_one=_layout(scheme) == "gptq",
        borrows=by_gptqmodel(scheme),
        stated_symmetric=all(section.get("sym", scheme.get("sym")) for section in sections),
    )


def _layout(scheme: Scheme) -> str:
    if scheme.get("is_marlin_format"):
        return "marlin"
    return scheme.word("checkpoint_format") or scheme.word("format", "gptq")
