"""Operations within a token's row. Most work on each run of `per` elements, such as a head."""

from __future__ import annotations

from dataclasses import dataclass

from attnc.ir.attention import Rotation
from attnc.ir.program import Op


class WithinRow(Op):
    """An operation that reads nothing but its inputs' rows for the same token."""

    mixes_rows = False
    states = ()
    weights = ()


@dataclass(frozen=True)
class Concat(WithinRow):
    """Each input is `heads` runs. The result has, for each head, their runs side by side."""

    digest_name = "concat"
    heads: int


@dataclass(frozen=True)
class Spread(WithinRow):
    """Each run, `times` over in its place."""

    digest_name = "spread"
    times: int
    per: int


@dataclass(frozen=True)
class Sum(WithinRow):
    digest_name = "sum"
    per: int


@dataclass(frozen=True)
class Max(WithinRow):
    digest_name = "max"
    per: int


@dataclass(frozen=True)
class Min(WithinRow):
    digest_name = "min"
    per: int


@dataclass(frozen=True)
class Softmax(WithinRow):
    digest_name = "softmax"
    per: int


@dataclass(frozen=True)
class TopK(WithinRow):
    """1 at each run's `count` largest elements and 0 elsewhere. The lower index wins a tie."""

    digest_name = "top_k"
    count: int
    per: int


@dataclass(frozen=True)
class Numbers(WithinRow):
    """Indices as a tensor of width 1."""

    digest_name = "numbers"


@dataclass(frozen=True)
class Rotate(WithinRow):
    """RoPE on each run. The second input is the tokens' positions."""

    digest_name = "rotate"
    rotation: Rotation
    per: int
