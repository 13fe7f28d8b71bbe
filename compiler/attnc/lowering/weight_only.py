"""Has the provider multiply by quantised weights as they are, however many rows a step has."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from attnc.lowering.program import LoweredModel
from attnc.lowering.rules import Rule
from attnc.lowering.storage import Quantised
from attnc.planning.decisions import Obstacle
from attnc.planning.request import Request

_TILE = 64
_OPTIONS = {
    "ep.cuda.fpa_intb_gemm": "1",
    # The kernel tunes itself for each power of two of rows, in scratch that holds a whole result:
    # up to this many at load. Longer steps go in pieces, so that no request waits for more tuning.
    "ep.cuda.matmul_nbits_m_chunk_size": "2048",
}


def _obstacles(request: Request, lowered: LoweredModel) -> Iterator[Obstacle]:
    """ORT hands the kernel such a matrix too, and then fails in a step of several rows."""
    storage = lowered.storage
    matrices = [product.matrix for product in storage.products.values()]
    matrices += [matrix for each in storage.experts.values() for matrix in (each.up, each.down)]
    for matrix in matrices:
        if isinstance(matrix, Quantised) and matrix.columns % _TILE:
            yield True, f"a matrix has {matrix.columns} columns, which is no multiple of {_TILE}"


WEIGHT_ONLY_GEMM: Rule[LoweredModel] = Rule(
    "weight_only_gemm",
    "a step of several rows reads quantised weights as they are, and unpacks no matrix",
    lambda _, m: replace(m, session_options={**m.session_options, **_OPTIONS}),
    match=lambda m: any(isinstance(p.matrix, Quantised) for p in m.storage.products.values()),
    obstacles=_obstacles,
    requires=("weight_only_gemm",),
)
