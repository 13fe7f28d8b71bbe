"""Has the provider multiply by quantised weights as they are, however many rows a step has."""

from __future__ import annotations

from dataclasses import replace

from attnc.lowering.program import LoweredModel
from attnc.lowering.rules import Rule
from attnc.lowering.storage import Quantised

_OPTIONS = {
    "ep.cuda.fpa_intb_gemm": "1",
    # The kernel tunes itself for each power of two of rows, in scratch that holds a whole result:
    # up to this many at load. Longer steps go in pieces, so that no request waits for more tuning.
    "ep.cuda.matmul_nbits_m_chunk_size": "2048",
}

WEIGHT_ONLY_GEMM: Rule[LoweredModel] = Rule(
    "weight_only_gemm",
    "a step of several rows reads quantised weights as they are, and unpacks no matrix",
    lambda _, m: replace(m, session_options={**m.session_options, **_OPTIONS}),
    match=lambda m: any(isinstance(p.matrix, Quantised) for p in m.storage.products.values()),
    requires=("weight_only_gemm",),
)
