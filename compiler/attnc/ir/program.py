"""The tensor program: what a decoder or an encoder computes.

A tensor is one row of `width` numbers for each token.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, get_args

from attnc.diagnostics import Span
from attnc.ir.attention import Layer
from attnc.ir.state import State

Comparison = Literal["<", "<=", ">", ">="]


@dataclass(frozen=True)
class Weight:
    """A checkpoint tensor. `span` is where it is named, `origin` the spec's line that led there."""

    name: str
    shape: tuple[int, ...]
    span: Span = field(compare=False, repr=False)
    origin: Span = field(compare=False, repr=False)


class Op(ABC):
    """An operation. These three have no defaults, so that a new one cannot get them wrong."""

    @property
    @abstractmethod
    def mixes_rows(self) -> bool:
        """Whether a token's result depends on other tokens, or on the token's place in the step."""

    @property
    @abstractmethod
    def states(self) -> tuple[State, ...]:
        """What it carries from one step to the next."""

    @property
    @abstractmethod
    def weights(self) -> tuple[Weight, ...]:
        """The checkpoint tensors that it reads."""


@dataclass(frozen=True)
class Input(Op):
    """`pixels`, `samples`, and an expert's `gate` and `up` are numbers.

    The rest are indices, one for each row, of width 0.
    """

    name: Literal["tokens", "positions", "pixels", "patch_x", "patch_y", "samples", "gate", "up"]

    mixes_rows = True
    states = ()
    weights = ()


@dataclass(frozen=True)
class Lookup(Op):
    """The table's row for each index, with any further axes flattened."""

    table: Weight

    mixes_rows = False
    states = ()

    @property
    def weights(self) -> tuple[Weight, ...]:
        return (self.table,)


@dataclass(frozen=True)
class Linear(Op):
    """The weight is [out, in], or [in, out] if `transposed`."""

    weight: Weight
    bias: Weight | None
    transposed: bool

    mixes_rows = False
    states = ()

    @property
    def weights(self) -> tuple[Weight, ...]:
        return tuple(filter(None, (self.weight, self.bias)))


@dataclass(frozen=True)
class Norm(Op):
    """Normalises each run of `per` elements, then multiplies by `offset + weight`, if any."""

    kind: Literal["rms", "layer"]
    weight: Weight | None
    bias: Weight | None
    eps: float
    per: int
    offset: float

    mixes_rows = False
    states = ()

    @property
    def weights(self) -> tuple[Weight, ...]:
        return tuple(filter(None, (self.weight, self.bias)))


@dataclass(frozen=True)
class Activation(Op):
    """A function of each element."""

    name: Literal[
        "silu", "gelu", "gelu_tanh", "relu", "tanh", "sigmoid",
        "softplus", "exp", "log", "sqrt", "abs", "floor", "neg",
    ]  # fmt: skip

    mixes_rows = False
    states = ()
    weights = ()


@dataclass(frozen=True)
class Elementwise(Op):
    """Two inputs of one width, or one of width 1. A comparison gives 1 or 0."""

    operator: Literal["+", "-", "*", "/", "min", "max"] | Comparison

    mixes_rows = False
    states = ()
    weights = ()


@dataclass(frozen=True)
class Constant(Op):
    """The same number, or flattened weight, for every row."""

    value: float | Weight

    mixes_rows = False
    states = ()

    @property
    def weights(self) -> tuple[Weight, ...]:
        return (self.value,) if isinstance(self.value, Weight) else ()


@dataclass(frozen=True)
class Slice(Op):
    """Elements from `start` on, of the row or of each run of `per`."""

    start: int
    per: int | None = None

    mixes_rows = False
    states = ()
    weights = ()


@dataclass(frozen=True)
class Attend(Op):
    """Inputs are Q, K and V before rotation, or Q alone if the layer borrows its cache.

    `sinks` has a logit for each head, which joins the softmax and adds nothing to the result.
    With `latent`, K and V are one tensor, and the group does not rotate it.
    """

    layer: Layer
    sinks: Weight | None = None
    latent: bool = False

    mixes_rows = True

    @property
    def weights(self) -> tuple[Weight, ...]:
        return (self.sinks,) if self.sinks else ()

    @property
    def states(self) -> tuple[State, ...]:
        layer, shape = self.layer, (self.layer.group.kv_heads, 0, self.layer.group.head_dim)
        parts = ("key", "value") if layer.lender is None else ()
        return tuple(State(layer.index, part, shape, None, "append", True) for part in parts)


@dataclass(frozen=True)
class WithMedia(Op):
    """Token embeddings with image and audio features in their placeholders' rows.

    It is in the program only when the model has media, and then exactly once, before any `Attend`.
    """

    mixes_rows = True
    states = ()
    weights = ()


@dataclass(frozen=True, eq=False)
class Tensor:
    """`path` is the enclosing `within` scope. An `in_f32` tensor is f32 on every target.

    One that is made from constants alone `has_rows` false: its one row stands for every token's.
    """

    op: Op
    inputs: tuple[Tensor, ...] = field(repr=False)
    width: int
    path: str
    in_f32: bool
    has_rows: bool = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        given = not self.inputs and not isinstance(self.op, Constant)
        object.__setattr__(self, "has_rows", given or any(x.has_rows for x in self.inputs))


@dataclass(frozen=True)
class Program:
    """The tensors that the result depends on, in the order they were made. The result is last."""

    tensors: tuple[Tensor, ...] = field(repr=False)

    @property
    def result(self) -> Tensor:
        return self.tensors[-1]

    def ancestors(self, tensor: Tensor) -> list[Tensor]:
        """The tensor and all that it depends on, in order."""
        needed = {tensor}
        for step in reversed(self.tensors):
            if step in needed:
                needed.update(step.inputs)
        return [step for step in self.tensors if step in needed]


def compares(op: Op) -> bool:
    return isinstance(op, Elementwise) and op.operator in get_args(Comparison)


def weights_of(tensors: Iterable[Tensor]) -> tuple[Weight, ...]:
    """Each weight once, in the order of first use."""
    return tuple(dict.fromkeys(weight for t in tensors for weight in t.op.weights))
