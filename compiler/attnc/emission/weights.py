"""The nodes that read weights: products, lookups and vectors, dense or quantised."""

from __future__ import annotations

from attnc.emission.graph import Builder, Element, Value
from attnc.meaning.program import Tensor, Weight
from attnc.planning.storage import Blob, Dense, Quantised, Storage

# A second shape for the same bytes of the data file: `name@view`.
VIEW = "@"

_CONTRIB = "com.microsoft"
# Lets the CPU kernel round activations to int8. Without it, decoding is several times slower.
_INT8_ACTIVATIONS = 4


class Weights:
    """Activations are [rows, width], in f32 for a `wide` tensor and else in the target's dtype."""

    def __init__(self, b: Builder, storage: Storage) -> None:
        self._b = b
        self._storage = storage
        self._products: dict[tuple[Tensor, Value], Value] = {}
        self._splits: dict[Value, list[Value]] = {}
        self._casts: dict[tuple[Value, Element], Value] = {}

    def linear(self, t: Tensor, x: Value) -> Value:
        whole, members = self.fused(t, x)
        if len(members) == 1:
            return whole
        if whole not in self._splits:
            widths = [member.width for member in members]
            self._splits[whole] = self._b.several("Split", len(widths), whole, widths, axis=1)
        return self._splits[whole][members.index(t)]

    def fused(self, t: Tensor, x: Value) -> tuple[Value, tuple[Tensor, ...]]:
        """The product that holds `t`, and the linears whose columns it has, in order."""
        members = self._storage.products[t].members
        if (members[0], x) not in self._products:
            self._products[members[0], x] = self._product(t, x)
        return self._products[members[0], x], members

    def lookup(self, t: Tensor, indices: Value) -> Value:
        table = self._storage.tables[t]
        if isinstance(table, Quantised):
            return self._quantised_rows(table, indices, self._element(t))
        rows = self._b("Gather", self._stored(table.blob), indices)
        same = table.blob.element == self._element(t)
        return rows if same else self._b.cast(rows, self._element(t))

    def vector(self, weight: Weight, element: Element, offset: float = 0.0) -> Value:
        """`offset + weight`, added in f32 when the data file is written."""
        return self._stored(self._storage.vectors[weight, element, offset].blob)

    def _product(self, t: Tensor, x: Value) -> Value:
        product, element = self._storage.products[t], self._element(t)
        matrix = product.matrix
        bias = self._stored(product.bias.blob) if product.bias else None
        label = matrix.blobs[0].name.rpartition(".")[0].rpartition(".")[2]
        if isinstance(matrix, Dense):
            weight = self._stored(matrix.blob, element)
            return self._b("Gemm", x, weight, bias, name=f"{label}/Gemm".lstrip("/"), transB=1)
        with self._b.scope(label):
            (result,) = self._b.several(
                "MatMulNBits",
                1,
                x,
                self._stored(matrix.codes),
                self._stored(matrix.scales, element),
                self._stored(matrix.zeros),
                domain=_CONTRIB,
                K=matrix.columns,
                N=matrix.codes.shape[0],
                bits=matrix.bits,
                block_size=matrix.block,
                accuracy_level=_INT8_ACTIVATIONS,
            )
            # The CUDA kernel takes no bias. On the CPU, ORT folds this Add into the product.
            return self._b("Add", result, bias) if bias else result

    def _quantised_rows(self, table: Quantised, indices: Value, element: Element) -> Value:
        rows, blocks, size = table.codes.shape
        codes = self._b.stored(f"{table.codes.name}{VIEW}rows", "u8", (rows, blocks * size))
        (result,) = self._b.several(
            "GatherBlockQuantized",
            1,
            codes,
            indices,
            self._stored(table.scales, element),
            self._stored(table.zeros),
            domain=_CONTRIB,
            bits=table.bits,
            block_size=table.block,
            gather_axis=0,
            quantize_axis=1,
        )
        padded = blocks * table.block != table.columns
        return self._b("Slice", result, [0], [table.columns], [1]) if padded else result

    def _stored(self, blob: Blob, element: Element | None = None) -> Value:
        """A cast of an initializer is folded when the model loads."""
        value = self._b.stored(blob.name, blob.element, blob.shape)
        if element is None or element == blob.element:
            return value
        if (value, element) not in self._casts:
            with self._b.at_top(f"/weights/{blob.name}"):
                self._casts[value, element] = self._b.cast(value, element)
        return self._casts[value, element]

    def _element(self, t: Tensor) -> Element:
        return "f32" if t.wide else self._storage.dtype
