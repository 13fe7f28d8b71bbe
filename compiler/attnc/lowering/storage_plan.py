"""Decides how a model's weights are shared, fused and packed in the data file.

Nothing here depends on the form, the pin or the capacity, so changing those keeps the file.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from attnc.backends.registry import BACKENDS
from attnc.diagnostics import error
from attnc.ir.experts import Experts, Stack
from attnc.ir.head_linear import HeadLinear
from attnc.ir.model import Model
from attnc.ir.program import Attend, Constant, Linear, Lookup, Norm, Tensor, Weight, compares
from attnc.ir.recurrent import Convolve
from attnc.lowering.activations import recognise
from attnc.lowering.quantisation import Packing, choose_packings, heads_of, matrix_of
from attnc.lowering.storage import (
    Blob,
    Dense,
    IntegerRows,
    Part,
    Product,
    Quantised,
    Storage,
    Stored,
    StoredExperts,
)
from attnc.options import DType
from attnc.targets.target import Target


@dataclass(frozen=True)
class Findings:
    """What only the checkpoint and its calibration can tell. Neither changes what is fused.

    `outliers` are as `choose_packings` takes them. `mean_squares` are of each matrix's inputs.
    """

    outliers: Mapping[Weight, float] = field(default_factory=dict)
    mean_squares: Mapping[Weight, Sequence[float]] = field(default_factory=dict)


def plan_storage(
    model: Model, target: Target, *, fuse: bool, findings: Findings | None = None
) -> Storage:
    """Every matrix is stored as [out, in], so a tied table serves its lookup and its head."""
    tensors = list(dict.fromkeys(t for program in model.programs for t in program.tensors))
    layout, backend = _Layout(model, target, findings or Findings()), BACKENDS[target.provider]
    users: dict[tuple[Weight, bool], list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        if weight := matrix_of(tensor):
            users[weight, isinstance(tensor.op, Linear) and tensor.op.transposed].append(tensor)

    # Fusing spares a kernel launch, or a quantisation of the input. A dense CPU product has
    # neither, and gains only where Q, K and V go on to be split into heads together.
    always_pays = backend.costly_launches or target.quant != "none"
    attends = (t.inputs for t in tensors if isinstance(t.op, Attend))
    attended = {t for inputs in attends if all(map(matrix_of, inputs)) for t in inputs}
    together: dict[object, list[Tensor]] = defaultdict(list)
    for (weight, _), sharing in users.items():
        first = sharing[0]
        if len(sharing) > 1 or isinstance(first.op, Lookup):
            layout.share(sharing)
        else:
            pays = fuse and (always_pays or first in attended)
            key = (first.inputs[0], first.in_f32, layout.packings.get(weight)) if pays else first
            together[key].append(first)
    for members in together.values():
        # Two products are as many launches as one and its Split, and move fewer bytes.
        apart = backend.costly_launches and len(members) == 2
        for some in [[member] for member in members] if apart else [members]:
            layout.fuse(some)
    for tensor in tensors:
        if isinstance(tensor.op, Experts):
            layout.mixture(tensor, tensor.op, target)
    for weight, element, offset in _vector_uses(tensors, target.dtype):
        layout.vector(weight, element, offset)

    return Storage(
        backend.quantised_in_f32,
        target,
        tuple(layout.items.values()),
        layout.products,
        layout.tables,
        layout.experts,
        layout.vectors,
        _capabilities(layout, target),
    )


def refitted(storage: Storage, model: Model, findings: Findings) -> Storage:
    """Findings bear on products and tables alone. The rest stays as the rules have left it."""
    new = plan_storage(model, storage.target, fuse=storage.fused, findings=findings)
    stacks = {m.blobs[0].name: m for e in storage.experts.values() for m in (e.up, e.down)}
    items = tuple(stacks.get(item.blobs[0].name, item) for item in new.items)
    return replace(storage, items=items, products=new.products, tables=new.tables)


class _Layout:
    """Collects what is stored, each item under a name of its own."""

    def __init__(self, model: Model, target: Target, findings: Findings) -> None:
        self.dtype = target.dtype
        self.packings = choose_packings(model, target)
        self._fitted = self.packings
        if findings != Findings():
            calibrated = bool(findings.mean_squares)
            self._fitted = choose_packings(model, target, findings.outliers, calibrated=calibrated)
        self._mean_squares = findings.mean_squares
        self._backend = BACKENDS[target.provider]
        self._has_4_bits = any(packing.bits == 4 for packing in self.packings.values())
        self.heads = heads_of(model)
        self.items: dict[str, Stored | IntegerRows] = {}
        self.products: dict[Tensor, Product] = {}
        self.tables: dict[Tensor, Stored] = {}
        self.experts: dict[Tensor, StoredExperts] = {}
        self._stacks: dict[tuple[Stack, DType], Stored] = {}
        self.vectors: dict[tuple[Weight, str, float], Dense] = {}

    def share(self, users: Sequence[Tensor]) -> None:
        """Store once a matrix that several linears and lookups read."""
        linears = [t for t in users if isinstance(t.op, Linear)]
        in_f32 = bool(linears) and all(t.in_f32 for t in users)
        matrix = self._matrix((linears or users)[:1], in_f32, table=len(linears) < len(users))
        for tensor in users:
            if isinstance(tensor.op, Linear):
                self.products[tensor] = Product(matrix, self._bias([tensor]), (tensor,))
            else:
                assert not isinstance(matrix, IntegerRows)
                self.tables[tensor] = matrix

    def fuse(self, members: Sequence[Tensor]) -> None:
        matrix = self._matrix(members, members[0].in_f32)
        product = Product(matrix, self._bias(members), tuple(members))
        self.products.update(dict.fromkeys(members, product))

    def mixture(self, tensor: Tensor, op: Experts, target: Target) -> None:
        backend = BACKENDS[target.provider]
        element: DType = "f32" if tensor.in_f32 else self.dtype
        # Scales that need no cast spare the graph two nodes for each matrix of each expert.
        scales: DType = "f32" if backend.quantised_in_f32 else element
        # The fused operator is right with this order on every provider.
        known = recognise(op.activate, gated=op.gated)
        faster = known and known.name == "swiglu" and op.up.weight in self.packings
        interleaved = op.gated and bool(faster or backend.readback_waits)
        source = tensor.inputs[0].op

        def stored(stack: Stack, norm: Norm | None = None) -> Stored:
            rows, columns = stack.count * stack.outputs, stack.inputs
            parts = (Part(stack.weight, rows, False, True, interleaved and len(stack.each) == 2),)
            if (stack, element) not in self._stacks:
                packing = self.packings.get(stack.weight)
                self._stacks[stack, element] = (
                    self._quantised(parts, columns, packing, scales, norm)
                    if packing
                    else self._dense(parts, element, (columns,) * (len(stack.weight.shape) - 2))
                )
            return self._stacks[stack, element]

        up = stored(op.up, source if isinstance(source, Norm) and source.weight else None)
        down = stored(op.down)
        up_bias, down_bias = (
            stored(stack) if stack else None for stack in (op.up_bias, op.down_bias)
        )
        assert not isinstance(up_bias, Quantised) and not isinstance(down_bias, Quantised)
        self.experts[tensor] = StoredExperts(op.up.count, up, down, up_bias, down_bias, interleaved)

    def vector(self, weight: Weight, element: DType, offset: float) -> None:
        if (weight, element, offset) not in self.vectors:
            parts = (Part(weight, math.prod(weight.shape)),)
            self.vectors[weight, element, offset] = self._dense(parts, element, (), offset)

    def _bias(self, members: Sequence[Tensor]) -> Dense | None:
        parts = tuple(Part(t.op.bias, t.width) for t in members if isinstance(t.op, Linear))
        if not any(part.weight for part in parts):
            return None
        return self._dense(parts, "f32" if members[0].in_f32 else self.dtype, ())

    def _matrix(
        self, members: Sequence[Tensor], in_f32: bool, *, table: bool = False
    ) -> Stored | IntegerRows:
        first = members[0]
        weight = matrix_of(first)
        assert weight
        if isinstance(first.op, Linear):
            linears = [(t.op, t.width) for t in members if isinstance(t.op, Linear)]
            parts = tuple(Part(op.weight, width, op.transposed) for op, width in linears)
        else:
            parts = (Part(weight, math.prod(weight.shape) // first.width),)
        columns = math.prod(weight.shape) // parts[0].rows
        if weight not in self.packings:
            return self._dense(parts, "f32" if in_f32 else self.dtype, (columns,))
        packing = max((self._fitted[p.weight] for p in parts if p.weight), key=lambda p: p.bits)
        if packing.integer:
            return self._integer_rows(parts, columns, packing.block)
        source = first.inputs[0].op
        norm = source if isinstance(source, Norm) and source.weight else None
        scales: DType = "bf16" if self.dtype == "bf16" else "f16"
        scales = packing.kept.scales if packing.kept else scales
        matrix = self._quantised(parts, columns, packing, scales, norm)
        name, rows = matrix.codes.name.removesuffix(":codes"), matrix.codes.shape[0]
        inner = not (table or matrix.column_stats)
        if matrix.bits == 4 and weight in self._mean_squares and not matrix.kept:
            # Where launches cost, a Mul before each product would take more than it gives.
            equalised = inner and not self._backend.costly_launches
            spread = Blob(f"{name}:spread", "f32", (1, columns)) if equalised else None
            matrix = replace(matrix, mean_squares=self._mean_squares[weight], spread=spread)
        converted = inner and self._has_4_bits and not packing.huge_inputs
        if converted and self._backend.quantised_in_f32:
            matrix = replace(matrix, row_scales=Blob(f"{name}:row_scales", "f32", (rows,)))
        self.items[name] = matrix
        return matrix

    def _integer_rows(self, parts: tuple[Part, ...], columns: int, run: int) -> IntegerRows:
        name, rows = self._name(parts), sum(part.rows for part in parts)
        codes = Blob(f"{name}:integers", "int8", (columns + -columns % run, rows))
        scales = Blob(f"{name}:row_scales", "f32", (rows,))
        matrix = self.items[name] = IntegerRows(codes, scales, parts, columns, run)
        return matrix

    def _quantised(
        self,
        parts: tuple[Part, ...],
        columns: int,
        packing: Packing,
        scale: DType,
        norm: Norm | None,
    ) -> Quantised:
        name, bits, block = self._name(parts), packing.bits, packing.block
        rows, blocks = sum(part.rows for part in parts), -(-columns // block)
        centre, spread = (Blob(f"{name}:{of}", "f32", (1, columns)) for of in ("centre", "spread"))
        zeros = Blob(f"{name}:zeros", "u8", (rows, -(-blocks * bits // 8)))
        matrix = Quantised(
            Blob(f"{name}:codes", "u8", (rows, blocks, block * bits // 8)),
            Blob(f"{name}:scales", scale, (rows, blocks)),
            None if packing.symmetric else zeros,
            parts,
            columns,
            bits,
            block,
            norm,
            (centre, spread) if any(part.weight in self.heads for part in parts) else None,
            exact=packing.exact,
        )
        if packing.kept:
            weight = parts[0].weight
            shape = (weight.shape[0], columns) if weight and parts[0].stacked else (columns,)
            order = Blob(f"{name}:order", "i32", shape) if packing.kept.order else None
            matrix = replace(matrix, column_stats=None, kept=True, order=order)
        if packing.residue:
            codes, scales = (replace(b, name=f"{b.name}:residue") for b in matrix.blobs[:2])
            residue = replace(matrix, codes=codes, scales=scales, column_stats=None)
            matrix = replace(matrix, residue=residue)
        self.items[name] = matrix
        return matrix

    def _dense(
        self, parts: tuple[Part, ...], element: DType, row: tuple[int, ...], offset: float = 0.0
    ) -> Dense:
        blob = Blob(self._name(parts), element, (sum(part.rows for part in parts), *row))
        dense = self.items[blob.name] = Dense(blob, parts, offset)
        return dense

    def _name(self, parts: Sequence[Part]) -> str:
        """`a.q.weight` and `a.k.weight` together are `a.q+k.weight`."""
        paths = [part.weight.name.split(".") for part in parts if part.weight]
        if len({len(path) for path in paths}) == 1:
            name = ".".join("+".join(dict.fromkeys(words)) for words in zip(*paths, strict=True))
        else:
            name = "+".join(".".join(path) for path in paths)
        while name in self.items:
            name += "'"
        return name


def _vector_uses(tensors: Sequence[Tensor], dtype: DType) -> Iterator[tuple[Weight, DType, float]]:
    for tensor in tensors:
        if isinstance(tensor.op, Norm):
            if tensor.op.weight:
                yield tensor.op.weight, "f32", tensor.op.offset
            if tensor.op.bias:
                yield tensor.op.bias, "f32", 0.0
        if isinstance(tensor.op, Attend) and tensor.op.sinks:
            yield tensor.op.sinks, "f32", 0.0
        if isinstance(tensor.op, HeadLinear):
            yield tensor.op.weight, "f32" if tensor.in_f32 else dtype, 0.0
        if isinstance(tensor.op, Convolve):
            yield from ((weight, dtype, 0.0) for weight in tensor.op.weights)
        for operand in tensor.inputs:
            if isinstance(operand.op, Constant) and isinstance(operand.op.value, Weight):
                wide = tensor.in_f32 or compares(tensor.op)
                yield operand.op.value, "f32" if wide else dtype, 0.0


def _capabilities(layout: _Layout, target: Target) -> tuple[str, ...]:
    products = [product.matrix for product in layout.products.values()]
    residues = [matrix.residue for matrix in products if isinstance(matrix, Quantised)]
    products += [matrix for e in layout.experts.values() for matrix in (e.up, e.down)]
    matrices: dict[str, Sequence[object]] = {
        "matmul_nbits": products,
        "gather_quantized": [*layout.tables.values(), *residues],
    }
    needed = [name for name, of in matrices.items() if any(isinstance(m, Quantised) for m in of)]
    needed += ["integer_product"] * any(isinstance(m, IntegerRows) for m in products)
    for name in needed:
        if not target.supports(name):
            release = target.first_with(name)
            raise error(
                f"the weights cannot be quantised: {target.lack(name)}",
                hint=f"{f'pin `--ort {release}`, or ' if release else ''}use `--quant none`",
            )
    return tuple(needed)
