"""Operations that give indices, one for each row."""

from __future__ import annotations

from dataclasses import dataclass

from attnc.ir.program import Input, Tensor
from attnc.ir.runs import WithinRow


@dataclass(frozen=True)
class Indices(WithinRow):
    """A tensor of width 1 as indices. Fractions are dropped."""

    digest_name = "indices"


@dataclass(frozen=True)
class WithoutMedia(WithinRow):
    """The tokens, with `token` in the place of each placeholder that an encoder fills."""

    digest_name = "without_media"
    token: int


def are_tokens(tensor: Tensor) -> bool:
    return tensor.op == Input("tokens") or isinstance(tensor.op, WithoutMedia)
