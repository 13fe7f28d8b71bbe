"""AWQ, in its `gemm` layout: codes packed along the outputs, the even ones of a word first."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnc.checkpoints.computed import like
from attnc.checkpoints.formats.coded import Parts
from attnc.checkpoints.formats.gptq import ByColumn, by_gptqmodel, shared_parts, stated
from attnc.checkpoints.formats.integers import Bytes, group_of, packed, require_bits, unpacked
from attnc.checkpoints.formats.scheme import Scheme


@dataclass(frozen=True)
class Awq(ByColumn):
    """In 8 bits, vLLM reads the codes `shuffled` as in 4, and GPTQModel writes them in order."""

    shuffled: bool

    @property
    def label(self) -> str:
        return f"{self.bits}-bit AWQ"

    def code_rows(self, first: int, last: int) -> Bytes:
        span, inner = self.words(first, last)
        words = self.codes.columns(*span)
        # Whole words are transposed, which is several times faster than single codes.
        codes = unpacked(words.T, self.bits).reshape(words.shape[1], len(words), -1)
        rows = codes.swapaxes(1, 2)[:, self._places()].reshape(-1, len(words))
        return packed(np.ascontiguousarray(rows[inner]), self.bits)

    def zeros_in(self, words: NDArray[Any]) -> Bytes:
        zeros = unpacked(words, self.bits).reshape(*words.shape, -1)
        return zeros[..., self._places()].reshape(len(words), -1)

    def _places(self) -> NDArray[np.intp]:
        """Of each output in its word."""
        places = np.arange(32 // self.bits)
        return places.reshape(2, -1).T.ravel() if self.shuffled else places


def check(scheme: Scheme) -> int:
    layout = scheme.word("version") or scheme.word("checkpoint_format") or scheme.word("format")
    if scheme.word("backend") == "llm-awq":
        layout = "llm-awq"
    if layout not in ("", "gemm"):
        raise scheme.unsupported(f"AWQ in the `{layout}` layout")
    return min(require_bits(scheme, "AWQ", bits) for bits in stated(scheme, "bits", 4))


def read(parts: Parts, scheme: Scheme) -> Awq:
    bits, scales, zeros = shared_parts(parts, scheme)
    codes = parts.take("qweight", ["I32"], (None, zeros.shape[1]))
    group = group_of(parts, codes.shape[0], scales.shape[0], stated(scheme, "group_size", 128))
    return Awq(
        *like(codes, (scales.shape[1], codes.shape[0])),
        *(bits, group, codes, scales, zeros, None),
        shuffled=bits == 4 or not by_gptqmodel(scheme),
    )
