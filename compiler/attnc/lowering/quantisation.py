"""How many bits each matrix gets, and in blocks of what length."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from attnc.backends.registry import BACKENDS
from attnc.diagnostics import did_you_mean, error
from attnc.ir.adapters import LowRank, token_tables
from attnc.ir.experts import MXFP4_BLOCK, Experts
from attnc.ir.model import Model
from attnc.ir.program import Attend, Linear, Lookup, Tensor, Weight
from attnc.lowering.mlps import mlps
from attnc.options import FOUR_BIT_QUANTS, Quant
from attnc.targets.target import Target

# Longer blocks are smaller and less accurate. A narrower matrix has too few of them.
_LONG_BLOCKS_FROM = 512
_MLP_BLOCK = 128
# The logits that a head's residue corrects, and the vocabulary from which that saves time.
SHORTLIST = 128
_RESIDUE_FROM = 16384
# The most bits that `int4_small` spends on an average weight: what the genai builder's int4 does.
_SMALL_BUDGET = 5


@dataclass(frozen=True)
class Packing:
    """The bits of a code, and the codes that share a scale.

    A `symmetric` block has no zero point: its middle code is 0, and its scale has a sign. With a
    `residue`, what the codes leave out is packed the same way, and read only where it matters.
    `exact` codes hold MXFP4 values without rounding.
    """

    bits: int
    block: int
    symmetric: bool = False
    residue: bool = False
    exact: bool = False

    @property
    def bits_per_weight(self) -> float:
        """With each block's 16-bit scale and zero point."""
        own = self.bits + (16 + (0 if self.symmetric else self.bits)) / self.block
        return own * (2 if self.residue else 1)


def matrix_of(tensor: Tensor) -> Weight | None:
    """The weight of a linear or the table of a lookup."""
    if isinstance(tensor.op, Linear):
        return tensor.op.weight
    return tensor.op.table if isinstance(tensor.op, Lookup) else None


def _matrices(tensor: Tensor) -> tuple[Weight, ...]:
    if isinstance(tensor.op, Experts):
        return tensor.op.up.weight, tensor.op.down.weight
    return tuple(filter(None, [matrix_of(tensor)]))


def choose_packings(model: Model, target: Target) -> dict[Weight, Packing]:
    """The matrices that are quantised, and how."""
    tensors = [tensor for program in model.programs for tensor in program.tensors]
    tables = {tensor.op.table for tensor in tensors if isinstance(tensor.op, Lookup)}
    # Indices have no width.
    columns = {w: t.inputs[0].width or t.width for t in tensors if (w := matrix_of(t))}
    stacks = {w: t.op for t in tensors if isinstance(t.op, Experts) for w in _matrices(t)}
    weight_only = not BACKENDS[target.provider].quantised_in_f32
    multiplied = {t.op.weight for t in tensors if weight_only and isinstance(t.op, Linear)}

    def packing(weight: Weight, quant: Quant) -> Packing:
        if weight in stacks:
            return _expert_packing(stacks[weight], quant, target)
        own = _packing(quant, columns[weight], weight in tables, target)
        return _for_weight_only_gemm(own, columns[weight]) if weight in multiplied else own

    overrides = dict(_for_experts(tensors, target)) | _overrides([*stacks, *columns], target)
    decoder = (weight for tensor in model.decoder.tensors for weight in _matrices(tensor))
    quants = dict.fromkeys(decoder, target.quant) | overrides
    packings = {w: packing(w, quant) for w, quant in quants.items() if quant != "none"}
    if target.quant in FOUR_BIT_QUANTS:
        long, downs = _long_mlps(model, target, columns, settled={*overrides, *tables})
        packings |= dict.fromkeys(long, Packing(4, _MLP_BLOCK))
        wider = {w: packing(w, "int8") for w in (*_sensitive(model), *downs) if w not in overrides}
        if target.quant != "int4":  # the budget must not part an expert's two matrices
            wider = _affordable(
                model, {w: p for w, p in wider.items() if w not in stacks}, packings
            )
        packings |= wider
    for head in _split_heads(model, target):
        if head not in overrides:
            block = 64 if _takes_long_blocks(columns[head], table=True) else 32
            packings[head] = Packing(4, block, symmetric=True, residue=True)
    return packings


def _packing(quant: Quant, columns: int, table: bool, target: Target) -> Packing:
    # The CPU kernel's time follows the number of blocks. At 64, zero points cost it nothing.
    if quant == "int4_small" and _takes_long_blocks(columns, table):
        return Packing(4, 64)
    if quant in FOUR_BIT_QUANTS:
        if not table:  # zero points slow the CPU's 4-bit kernel by an eighth
            return Packing(4, 32, symmetric=True)
        for block in (32, 16, 64, 128):
            if _can_be_looked_up(columns, block):
                return Packing(4, block)
    # Beside 4-bit errors, those of long 8-bit blocks do not count. Padding would be read too.
    long = target.quant in FOUR_BIT_QUANTS and columns >= _LONG_BLOCKS_FROM
    return Packing(8, next((n for n in (128, 64) if long and columns % n == 0), 32))


def _for_weight_only_gemm(packing: Packing, columns: int) -> Packing:
    """That kernel takes only symmetric blocks of 32. Others are unpacked in each step."""
    return packing if columns % 64 else Packing(packing.bits, 32, symmetric=True)


def _expert_packing(op: Experts, quant: Quant, target: Target) -> Packing:
    """The fused operator wants no zero points, and one length of block for both matrices."""
    if op.mxfp4 and quant == "int8":
        return Packing(8, MXFP4_BLOCK, symmetric=True, exact=True)
    both = [_packing(quant, stack.inputs, False, target) for stack in (op.up, op.down)]
    return replace(min(both, key=lambda packing: packing.block), symmetric=True)


def _for_experts(tensors: Iterable[Tensor], target: Target) -> Iterator[tuple[Weight, Quant]]:
    """A router stays dense, since a small error there changes the expert. MXFP4 fits 8 bits.

    Without `quant`, MXFP4 is unpacked where an 8-bit kernel would round its input, or has no f32.
    """
    exact_kernel = target.dtype != "f32" and not BACKENDS[target.provider].quantised_in_f32
    packs = exact_kernel or target.quant != "none"
    for tensor in tensors:
        if isinstance(tensor.op, Experts):
            yield from ((weight, "none") for weight in _linears_before([tensor.inputs[1]]))
            yield from (
                (weight, "int8") for weight in _matrices(tensor) if packs and tensor.op.mxfp4
            )


def _takes_long_blocks(columns: int, table: bool) -> bool:
    whole = columns >= _LONG_BLOCKS_FROM and columns % 64 == 0
    return whole and (not table or _can_be_looked_up(columns, 64))


def _long_mlps(
    model: Model, target: Target, columns: Mapping[Weight, int], settled: set[Weight]
) -> tuple[list[Weight], list[Weight]]:
    """The MLP matrices that get long blocks, and the down projections whose 8 bits make up for it.

    With all of them, `int4` is more accurate than in blocks of 32, and with half it is less.
    The early ones matter most.
    """

    def fits(weight: Weight) -> bool:
        return columns[weight] >= _LONG_BLOCKS_FROM and columns[weight] % _MLP_BLOCK == 0

    found = mlps(model.decoder) if BACKENDS[target.provider].costly_blocks else ()
    chosen = [
        (*ups, down)
        for ups, down in found
        if all(map(fits, ups)) and settled.isdisjoint((*ups, down))
    ]
    widened = chosen if target.quant == "int4" else chosen[: len(chosen) // 3]
    return [w for mlp in chosen for w in mlp if fits(w)], [mlp[-1] for mlp in widened]


def _can_be_looked_up(columns: int, block: int) -> bool:
    """Before ORT 1.27, an odd number of 4-bit blocks is misread."""
    return -(-columns // block) % 2 == 0


def _split_heads(model: Model, target: Target) -> Iterator[Weight]:
    """Heads that get 4 bits and a residue. Only the likeliest tokens' logits need all 8 bits."""
    if target.quant != "int4" or BACKENDS[target.provider].costly_launches:
        return
    heads = heads_of(model)
    for tensor in model.decoder.tensors:
        op = tensor.op
        if isinstance(op, Linear) and op.weight in heads and not op.bias:
            fits = tensor.width >= _RESIDUE_FROM and _can_be_looked_up(tensor.inputs[0].width, 32)
            if fits:
                yield op.weight


def _affordable(
    model: Model, wider: Mapping[Weight, Packing], packings: Mapping[Weight, Packing]
) -> dict[Weight, Packing]:
    """Those of `wider` that fit the budget, in order. A vocabulary's rows are too many for it."""

    def spare(weight: Weight, packing: Packing) -> float:
        return math.prod(weight.shape) * (_SMALL_BUDGET - packing.bits_per_weight)

    left, chosen = sum(spare(*item) for item in packings.items()), {}
    large = {*heads_of(model), *token_tables(model.decoder)}
    for weight, packing in wider.items():
        cost = spare(weight, packings[weight]) - spare(weight, packing)
        if weight not in large and cost <= left:
            left, chosen[weight] = left - cost, packing
    return chosen


def _overrides(matrices: Sequence[Weight], target: Target) -> dict[Weight, Quant]:
    """The first pattern that matches a matrix decides."""
    quants: dict[Weight, Quant] = {}
    for pattern, quant in reversed(target.quant_overrides):
        matched = [weight for weight in matrices if fnmatchcase(weight.name, pattern)]
        if not matched:
            raise error(
                f"the pattern `{pattern}` in `quant_overrides` matches no matrix of the model",
                hint=did_you_mean(pattern, (weight.name for weight in matrices))
                or f"a pattern must match a whole name, such as `{matrices[-1].name}`",
            )
        quants.update(dict.fromkeys(matched, quant))
    return quants


def heads_of(model: Model) -> set[Weight]:
    """The matrices that make the logits."""
    return set(_linears_before([model.decoder.result]))


def _sensitive(model: Model) -> Iterator[Weight]:
    """The matrices whose errors cost most for their size.

    They are the tables, those that make keys and values, and all after the last attention, whose
    errors reach the logits with no layer left to dilute them.
    """
    cached: list[Tensor] = []
    last = True
    for tensor in reversed(model.decoder.tensors):
        if isinstance(tensor.op, Attend):
            cached, last = [*cached, *tensor.inputs[1:]], False
        elif last or isinstance(tensor.op, Lookup):
            yield from _matrices(tensor)
    yield from _linears_before(cached)


def _linears_before(ends: list[Tensor]) -> Iterator[Weight]:
    seen = set()
    while ends:
        tensor = ends.pop()
        if isinstance(tensor.op, Linear):
            yield tensor.op.weight
        elif tensor not in seen and not isinstance(tensor.op, LowRank):
            seen.add(tensor)
            ends += tensor.inputs
