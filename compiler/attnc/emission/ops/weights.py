"""The nodes that read weights: products, lookups and vectors, dense or quantised."""

from __future__ import annotations

import math
from dataclasses import replace

from attnc.emission import names
from attnc.emission.graph import Builder, Element, Value
from attnc.emission.ops.integer_product import converted_product, integer_product
from attnc.emission.ops.unpacking import unpacked_rows
from attnc.ir.program import Tensor, Weight
from attnc.lowering.quantisation import SHORTLIST, matrix_of
from attnc.lowering.storage import (
    Blob,
    Dense,
    IntegerRows,
    Quantised,
    Storage,
    Stored,
    StoredExperts,
)

# A second name and shape for the same bytes of the data file: `name@view`. If the view is a
# number, the bytes are cut into pieces of its size, and it is that piece.
VIEW = "@"

_CONTRIB = "com.microsoft"
# Lets the CPU kernel round activations to int8. Without it, decoding is several times slower.
INT8_ACTIVATIONS = 4


def squares_output(linear: Tensor) -> str:
    """The output of an `observed` graph for the product that starts with this linear."""
    weight = matrix_of(linear)
    assert weight
    return f"squares.{weight.name}"


class Weights:
    """Activations are [rows, width], in the target's dtype unless the tensor is `in_f32`.

    With `integer`, matrices that are quantised in blocks go through the integer product.
    """

    def __init__(self, b: Builder, storage: Storage, *, integer: bool = False) -> None:
        self._integer = integer
        self._b = b
        self._storage = storage
        self._products: dict[tuple[Tensor, Value], Value] = {}
        self._splits: dict[Value, list[Value]] = {}
        self._casts: dict[tuple[Value, Element], Value] = {}

    def linear(self, t: Tensor, x: Value) -> Value:
        whole, members = self.fused(t, x)
        if len(members) == 1:
            if not self._storage.quantised_in_f32 and t.has_rows:  # as for the parts below
                whole.element, whole.shape = self._element(t), (f"{x.name}/rows", t.width)
            return whole
        if whole not in self._splits:
            widths = [member.width for member in members]
            self._splits[whole] = self._b.several("Split", len(widths), whole, widths, axis=1)
            for part, member in zip(self._splits[whole], members, strict=True):
                # With the widths declared, ORT fuses a gate's activation and its product.
                part.element, part.shape = (
                    self._element(member),
                    (f"{whole.name}/rows", member.width),
                )
        return self._splits[whole][members.index(t)]

    def fused(self, t: Tensor, x: Value) -> tuple[Value, tuple[Tensor, ...]]:
        """The product that holds `t`, and the linears whose columns it has, in order."""
        members = self._storage.products[t].members
        if (members[0], x) not in self._products:
            self._products[members[0], x] = self._product(t, x)
        return self._products[members[0], x], members

    def lookup(self, t: Tensor, indices: Value, element: Element) -> Value:
        table = self._storage.tables[t]
        if isinstance(table, Quantised):
            return self._quantised_rows(table, indices, element)
        rows = self._b("Gather", self._stored(table.blob), indices)
        return rows if table.blob.element == element else self._b.cast(rows, element)

    def vector(self, weight: Weight, element: Element, offset: float = 0.0) -> Value:
        """`offset + weight`, added in f32 when the data file is written."""
        vectors = self._storage.vectors
        stored = vectors.get((weight, element, offset)) or vectors[weight, "f32", offset]
        return self._stored(stored.blob, element)

    def of_experts(self, t: Tensor) -> StoredExperts:
        return self._storage.experts[t]

    def stack(self, blob: Blob, experts: StoredExperts, element: Element | None = None) -> Value:
        """[experts, out], or [experts, out, the rest]."""
        rows, *rest = blob.shape
        shape = (experts.count, rows // experts.count, *([math.prod(rest)] if rest else ()))
        return self._stored(Blob(f"{blob.name}{VIEW}stack", blob.element, shape), element)

    def in_order(self, matrix: Stored, rows: Value, experts: Value) -> Value:
        """Each row's columns in the order that its expert's matrix has them."""
        if not (isinstance(matrix, Quantised) and matrix.order):
            return rows
        orders = self._b("Gather", self._stored(matrix.order), experts)
        return self._b("GatherElements", rows, orders, axis=1)

    def expert_product(
        self, experts: StoredExperts, matrix: Stored, expert: int, x: Value, element: Element
    ) -> Value:
        def own(blob: Blob) -> Blob:
            shape = (blob.shape[0] // experts.count, *blob.shape[1:])
            return Blob(f"{blob.name}{VIEW}{expert}", blob.element, shape)

        if isinstance(matrix, Dense):
            weight = self._stored(own(matrix.blob), element)
            return self._b("Gemm", x, weight, name=f"{expert}/Gemm", transB=1)
        (result,) = self._b.several(
            "MatMulNBits",
            1,
            x,
            self._stored(own(matrix.codes)),
            self._stored(own(matrix.scales)),
            self._stored(own(matrix.zeros)) if matrix.zeros else None,
            name=f"{expert}/MatMulNBits",
            domain=_CONTRIB,
            K=matrix.columns,
            N=own(matrix.codes).shape[0],
            bits=matrix.bits,
            block_size=matrix.block,
            accuracy_level=INT8_ACTIVATIONS,
        )
        return result

    def _product(self, t: Tensor, x: Value) -> Value:
        product, element = self._storage.products[t], self._element(t)
        matrix = product.matrix
        bias = self._stored(product.bias.blob) if product.bias else None
        label = matrix.blobs[0].name.rpartition(".")[0].rpartition(".")[2]
        if self._storage.observed:
            self._observe(t, x)
        if isinstance(matrix, Dense):
            weight = self._stored(matrix.blob, element)
            return self._b("Gemm", x, weight, bias, name=f"{label}/Gemm".lstrip("/"), transB=1)
        with self._b.scope(label):
            result = self._quantised_product(matrix, x, element)
            # ORT folds the Add of a vector into the product, which CUDA's fastest kernel refuses.
            if bias and not self._storage.quantised_in_f32:
                bias = self._b("Unsqueeze", bias, [0])
            return self._b("Add", result, bias) if bias else result

    def _observe(self, t: Tensor, x: Value) -> None:
        if (name := squares_output(t)) not in (output.name for output in self._b.graph.outputs):
            sums = self._b("ReduceSumSquare", self._b.cast(x, "f32"), [0], keepdims=0)
            self._b.output(sums, name, "f32", (t.inputs[0].width,))

    def _quantised_product(
        self, matrix: Quantised | IntegerRows, x: Value, element: Element
    ) -> Value:
        b, shift = self._b, None
        if isinstance(matrix, Quantised) and matrix.column_stats:
            centre, spread = (self._stored(blob, element) for blob in matrix.column_stats)
            shift, x = b("Gemm", x, centre, transB=1), b("Mul", x, spread)
        inner = "f32" if self._storage.quantised_in_f32 else element
        x = x if inner == element else b.cast(x, inner)
        if isinstance(matrix, IntegerRows):
            stored = map(self._stored, matrix.blobs)
            result = integer_product(b, x, matrix.columns, matrix.run, *stored)
        else:
            x = b("Mul", x, self._stored(matrix.spread, inner)) if matrix.spread else x
            # MatMulNBits takes each column's group too, but then unpacks the matrix in every step.
            x = b("Gather", x, self._stored(matrix.order), axis=1) if matrix.order else x
            if self._integer and matrix.row_scales:
                result = converted_product(b, x, matrix, self._view)
            else:
                result = self._block_product(matrix, x, inner)
        result = result if inner == element else b.cast(result, element)
        return b("Add", result, shift) if shift else result

    def _view(self, blob: Blob) -> Value:
        """A name of its own, so that ORT can drop the blobs that it has packed for MatMulNBits."""
        return self._stored(replace(blob, name=f"{blob.name}{VIEW}rank{len(blob.shape)}"))

    def _block_product(self, matrix: Quantised, x: Value, inner: Element) -> Value:
        # The CPU kernel gives garbage if its codes are constant and its scales are not. Scales are
        # cast at load, so the codes pass an Identity, which stays whenever optimisations are off.
        b = self._b
        (result,) = b.several(
            "MatMulNBits",
            1,
            x,
            b("Identity", self._stored(matrix.codes)),
            self._stored(matrix.scales, inner),
            self._stored(matrix.zeros) if matrix.zeros else None,
            domain=_CONTRIB,
            K=matrix.columns,
            N=matrix.codes.shape[0],
            bits=matrix.bits,
            block_size=matrix.block,
            accuracy_level=INT8_ACTIVATIONS,
        )
        return self._corrected(result, matrix.residue, x, inner) if matrix.residue else result

    def _corrected(self, logits: Value, residue: Quantised, x: Value, element: Element) -> Value:
        """Adds the residue's share to each row's largest logits."""
        b = self._b
        _, best = b.several("TopK", 2, logits, [SHORTLIST], sorted=0)
        missing = b("MatMul", self._quantised_rows(residue, best, element), b("Unsqueeze", x, [2]))
        return b(
            "ScatterElements", logits, best, b("Squeeze", missing, [2]), axis=1, reduction="add"
        )

    def _quantised_rows(self, table: Quantised, indices: Value, element: Element) -> Value:
        rows, blocks, size = table.codes.shape
        # Views of its own, so that nothing which ORT does for the lookup reaches a tied head.
        codes = Blob(f"{table.codes.name}{VIEW}rows", "u8", (rows, blocks * size))
        scales = replace(table.scales, name=f"{table.scales.name}{VIEW}rows")
        packed, steps = self._stored(codes), self._stored(scales, element)
        zeros = self._stored(table.zeros) if table.zeros else None
        if self._storage.plain_lookups:
            result = unpacked_rows(self._b, table, indices, packed, steps, zeros)
        else:
            if not zeros and not self._storage.quantised_in_f32:
                zeros = self._middle_codes(table)
            (result,) = self._b.several(
                "GatherBlockQuantized",
                1,
                packed,
                indices,
                steps,
                zeros,
                domain=_CONTRIB,
                bits=table.bits,
                block_size=table.block,
                gather_axis=0,
                quantize_axis=1,
            )
        if blocks * table.block != table.columns:
            result = self._b("Slice", result, [0], [table.columns], [-1])
        if table.residue:
            result = self._b("Add", result, self._quantised_rows(table.residue, indices, element))
        if table.column_stats:
            centre, spread = (self._stored(blob, element) for blob in table.column_stats)
            result = self._b("Add", self._b("Mul", result, spread), centre)
        return result

    def _middle_codes(self, table: Quantised) -> Value:
        """A symmetric table's zero points, made at load. Without any, CUDA's lookup assumes 0."""
        rows, blocks, _ = table.codes.shape
        middle = self._b.const(0x80 if table.bits == 8 else 0x88, "u8")
        return self._b("Expand", middle, [rows, -(-blocks * table.bits // 8)])

    def _stored(self, blob: Blob, element: Element | None = None) -> Value:
        """A cast of an initializer is folded when the model loads."""
        clashes = blob.name in self._storage.offsets and names.is_interface(blob.name)
        name = f"{blob.name}{VIEW}weight" if clashes else blob.name
        value = self._b.stored(name, blob.element, blob.shape)
        if element is None or element == blob.element:
            return value
        if (value, element) not in self._casts:
            with self._b.at_top(f"/weights/{blob.name}"):
                self._casts[value, element] = self._b.cast(value, element)
        return self._casts[value, element]

    def _element(self, t: Tensor) -> Element:
        return "f32" if t.in_f32 else self._storage.dtype
