"""Attention groups, and a model's layers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from attnc.diagnostics import Span
from attnc.ir.masks import Predicate, Term
from attnc.options import Scores

# A row's place in its sequence, and in an image its row and its column.
AXES = ("t", "y", "x")


@dataclass(frozen=True)
class Rotation:
    """RoPE on a head's first `2 * len(frequencies)` elements.

    Element i pairs with i + len(frequencies), or with its neighbour if `interleaved`. Cosines and
    sines are multiplied by `scale`. `limit` is the longest sequence that the frequencies suit.

    `axes` says for each frequency which of `AXES` it follows; without them, all follow the first.
    With several `parts`, a head is that many smaller ones, which take the frequencies in turn.
    """

    frequencies: tuple[float, ...]
    scale: float = 1.0
    interleaved: bool = False
    limit: int | None = None
    axes: tuple[int, ...] = ()
    parts: int = 1

    def shortened(self, pairs: int) -> Rotation:
        """No more than that many pairs."""
        pairs -= pairs % self.parts
        return replace(self, frequencies=self.frequencies[:pairs], axes=self.axes[:pairs])

    def partners(self, head_dim: int) -> list[int]:
        """For each element of a head, the one that it turns with, or itself if it does not turn."""
        half = len(self.frequencies)
        turned = [i ^ 1 if self.interleaved else (i + half) % (2 * half) for i in range(2 * half)]
        return [*turned, *range(2 * half, head_dim)]


@dataclass(frozen=True, eq=False)
class Group:
    """One `attention` block. Scores are scaled, capped, biased, masked, then normalised."""

    name: str
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    softcap: float | None
    rope: Rotation | None
    mask: Predicate
    bias: Term | None
    scores: Scores | None
    span: Span  # of the block's name
    spans: Mapping[str, Span] = field(repr=False)  # of the value of each field that was written

    def at(self, name: str) -> Span:
        return self.spans.get(name, self.span)


@dataclass(frozen=True)
class Layer:
    """`lender` is the index of the earlier layer of this group whose cache it reads, if any."""

    index: int
    group: Group
    lender: int | None = None

    @property
    def name(self) -> str:
        return self.group.name


@dataclass(frozen=True)
class PlainLayer:
    """A layer that does not attend. `name` is the spec's word for its kind."""

    index: int
    name: str
