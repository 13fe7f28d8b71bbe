"""A projection of each head by its own matrix."""

from __future__ import annotations

from dataclasses import dataclass

from attnc.ir.program import Op, Weight


@dataclass(frozen=True)
class HeadLinear(Op):
    """The weight's rows are split evenly among the heads. A head uses `rows` from `start` of its
    own, as [out, in], or as [in, out] if `transposed`."""

    weight: Weight
    heads: int
    start: int
    rows: int
    transposed: bool

    digest_name = "head_linear"
    mixes_rows = False
    states = ()

    @property
    def weights(self) -> tuple[Weight, ...]:
        return (self.weight,)
