"""What a data file holds: dense and quantised matrices, and where their bytes lie."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from attnc.ir.program import Norm, Tensor, Weight
from attnc.options import DTYPE_BYTES, DType
from attnc.targets.target import Target

DATA_FILE = "model.onnx.data"
_ELEMENT_BYTES = {"u8": 1, "e8": 1, "i32": 4} | {str(name): n for name, n in DTYPE_BYTES.items()}
_LONGEST_RUN = 64  # of a rotation that a step applies to weights


@dataclass(frozen=True)
class Blob:
    """One run of bytes in the data file."""

    name: str
    element: DType | Literal["u8", "e8", "int8", "i32"]
    shape: tuple[int, ...]

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * _ELEMENT_BYTES[self.element]


@dataclass(frozen=True)
class Part:
    """A checkpoint tensor seen as `rows` rows. Without a weight, the rows are zeros.

    A `stacked` one has each expert's rows in turn: gate's and then up's, or the two `interleaved`.
    """

    weight: Weight | None
    rows: int
    transposed: bool = False
    stacked: bool = False
    interleaved: bool = False


@dataclass(frozen=True)
class Dense:
    """The parts' rows, one part after another, plus `offset`. A vector's rows are numbers."""

    blob: Blob
    parts: tuple[Part, ...]
    offset: float = 0.0

    @property
    def blobs(self) -> tuple[Blob, ...]:
        return (self.blob,)


@dataclass(frozen=True)
class Quantised:
    """Rows in blocks of `block` numbers, each with a scale, and a zero point unless symmetric.

    `norm` made the matrix's input, if a norm did: its weights tell which columns matter most.
    With `column_stats`, which is a centre and a spread for each column, a weight is stored as
    `(weight - centre) / spread`. A `residue` holds what the codes leave out of that.
    `exact` codes are not rounded.

    Calibration gives the `mean_squares` of the inputs, which tell more than a norm. With a `spread`
    for each column, a weight is stored as `weight / spread`, and its input is multiplied by it.
    `row_scales` let a long step turn the matrix into rows for the integer product.

    `kept` codes are the checkpoint's own. With act-order, their columns and so the input's are in
    the `order` that the matrix, or each expert, has.
    """

    codes: Blob
    scales: Blob
    zeros: Blob | None
    parts: tuple[Part, ...]
    columns: int
    bits: int
    block: int
    norm: Norm | None
    column_stats: tuple[Blob, Blob] | None
    residue: Quantised | None = None
    exact: bool = False
    mean_squares: Sequence[float] | None = field(default=None, repr=False, compare=False)
    spread: Blob | None = None
    row_scales: Blob | None = None
    kept: bool = False
    order: Blob | None = None

    @property
    def blobs(self) -> tuple[Blob, ...]:
        optional = self.zeros, *(self.column_stats or ()), self.spread, self.row_scales, self.order
        own = self.codes, self.scales, *filter(None, optional)
        return (*own, *(self.residue.blobs if self.residue else ()))

    @property
    def run(self) -> int:
        return min(self.block, _LONGEST_RUN)


@dataclass(frozen=True)
class IntegerRows:
    """Rows whose runs are rotated, in int8 with one scale each. `codes` are transposed."""

    codes: Blob
    scales: Blob
    parts: tuple[Part, ...]
    columns: int
    run: int
    bits: int = 8

    @property
    def blobs(self) -> tuple[Blob, ...]:
        return self.codes, self.scales


Stored = Dense | Quantised


@dataclass(frozen=True)
class Product:
    """One matrix product, whose columns are the results of `members` side by side."""

    matrix: Stored | IntegerRows
    bias: Dense | None
    members: tuple[Tensor, ...]


@dataclass(frozen=True)
class StoredExperts:
    """Each item has the rows of `count` experts, so a node can read one expert's or all."""

    count: int
    up: Stored
    down: Stored
    up_bias: Dense | None
    down_bias: Dense | None
    interleaved: bool


@dataclass(frozen=True)
class Storage:
    """`items` are in the data file's order. The mappings say which of them each use reads."""

    quantised_in_f32: bool
    target: Target = field(repr=False)  # with every override that the plan has added
    items: tuple[Stored | IntegerRows, ...] = field(repr=False)
    products: Mapping[Tensor, Product] = field(repr=False)
    tables: Mapping[Tensor, Stored] = field(repr=False)
    experts: Mapping[Tensor, StoredExperts] = field(repr=False)
    vectors: Mapping[tuple[Weight, str, float], Dense] = field(repr=False)
    relies_on: tuple[str, ...]
    plain_lookups: bool = False  # standard operators unpack a quantised table's rows, in f32
    observed: bool = False  # the graph also gives each product's inputs' sums of squares

    @property
    def dtype(self) -> DType:
        return self.target.dtype

    @property
    def rounded_to_4_bits(self) -> list[Quantised]:
        """The matrices that a calibration bears on."""
        matrices = {id(p.matrix): p.matrix for p in self.products.values()}.values()
        return [m for m in matrices if isinstance(m, Quantised) and m.bits == 4 and not m.kept]

    @property
    def coarse(self) -> list[Quantised | IntegerRows]:
        """The matrices that the checkpoint's outliers bear on."""
        rows = (item for item in self.items if isinstance(item, IntegerRows))
        return [*self.rounded_to_4_bits, *rows]

    @property
    def calibrated(self) -> bool:
        return any(isinstance(item, Quantised) and item.mean_squares for item in self.items)

    @property
    def fused(self) -> bool:
        return any(len(product.members) > 1 for product in self.products.values())

    @property
    def limits(self) -> tuple[str, ...]:
        if "matmul_nbits" not in self.relies_on:
            return ()
        return (
            "On the CPU, MatMulNBits gives wrong results unless ORT makes its scales constant. Do "
            "not disable the ConstantFolding optimiser by name, and do not run a CUDA build on "
            "the CPU at the optimisation level ORT_ENABLE_BASIC.",
        )

    @cached_property
    def offsets(self) -> Mapping[str, int]:
        """Where each blob starts. Large ones start a page, so that a runtime can map them."""
        offsets, end = {}, 0
        for blob in (blob for item in self.items for blob in item.blobs):
            offsets[blob.name] = end + -end % (4096 if blob.bytes >= 1 << 18 else 64)
            end = offsets[blob.name] + blob.bytes
        return offsets

    @property
    def bytes(self) -> int:
        last = [blob for item in self.items[-1:] for blob in item.blobs][-1:]
        return sum(self.offsets[blob.name] + blob.bytes for blob in last)
