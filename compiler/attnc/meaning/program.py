"""The tensor program that a decoder function leaves behind when it is evaluated.

A tensor is one row of `width` numbers for each token. Only `Attend` looks across rows.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from attnc.diagnostics import Span
from attnc.meaning.attention import Layer


@dataclass(frozen=True)
class Weight:
    """A checkpoint tensor. `span` is where it is named, `origin` the spec's line that led there."""

    name: str
    shape: tuple[int, ...]
    span: Span = field(compare=False, repr=False)
    origin: Span = field(compare=False, repr=False)


@dataclass(frozen=True)
class Input:
    """`pixels` and `samples` are numbers. The rest are indices, one for each row, of width 0."""

    name: Literal["tokens", "positions", "pixels", "patch_x", "patch_y", "samples"]


@dataclass(frozen=True)
class Lookup:
    """The table's row for each index, with any further axes flattened."""

    table: Weight


@dataclass(frozen=True)
class Linear:
    """The weight is [out, in], or [in, out] if `transposed`."""

    weight: Weight
    bias: Weight | None
    transposed: bool


@dataclass(frozen=True)
class Norm:
    """Normalises each run of `per` elements, then multiplies by `offset + weight`, if any."""

    kind: Literal["rms", "layer"]
    weight: Weight | None
    bias: Weight | None
    eps: float
    per: int
    offset: float


@dataclass(frozen=True)
class Activation:
    name: Literal["silu", "gelu", "gelu_tanh", "relu", "tanh", "sigmoid"]


@dataclass(frozen=True)
class Elementwise:
    """Two inputs of one width, or one of width 1. At least one of them has a row for each token."""

    operator: Literal["+", "-", "*", "/"]


@dataclass(frozen=True)
class Constant:
    """An operand of `Elementwise`: the same number, or weight of rank 1, for every row."""

    value: float | Weight


@dataclass(frozen=True)
class Slice:
    start: int


@dataclass(frozen=True)
class Attend:
    """Inputs are Q, K and V before rotation, or Q alone if the layer borrows its cache."""

    layer: Layer


@dataclass(frozen=True)
class WithMedia:
    """Token embeddings with image and audio features in their placeholders' rows.

    It is in the program only when the model has media, and then exactly once, before any `Attend`.
    """


Op = (
    Input
    | Lookup
    | Linear
    | Norm
    | Activation
    | Elementwise
    | Constant
    | Slice
    | Attend
    | WithMedia
)


@dataclass(frozen=True, eq=False)
class Tensor:
    """`path` is the enclosing `within` scope. A `wide` tensor is f32 on every target."""

    op: Op
    inputs: tuple[Tensor, ...] = field(repr=False)
    width: int
    path: str
    wide: bool


@dataclass(frozen=True)
class Program:
    """The tensors that the result depends on, in the order they were made. The result is last."""

    tensors: tuple[Tensor, ...] = field(repr=False)

    @property
    def result(self) -> Tensor:
        return self.tensors[-1]


def weights_of(tensors: Iterable[Tensor]) -> tuple[Weight, ...]:
    """Each weight once, in the order of first use."""
    found = (v for t in tensors for v in vars(t.op).values() if isinstance(v, Weight))
    return tuple(dict.fromkeys(found))
