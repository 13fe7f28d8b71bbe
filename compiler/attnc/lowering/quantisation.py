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
from attnc.ir.kept import Kept
from attnc.ir.model import Model, Spec
from attnc.ir.program import Attend, Linear, Lookup, Tensor, Weight
from attnc.lowering.mlps import mlps
from attnc.options import FOUR_BIT_QUANTS, Options, Quant
from attnc.targets.target import Target

# Longer blocks are smaller and less accurate. A narrower matrix has too few of them.
_LONG_BLOCKS_FROM = 512
# The inputs that `int8_fast` rotates together. Longer runs spread an outlier further.
_RUN = 64
# The logits that a head's residue corrects, and the vocabulary from which that saves time.
SHORTLIST = 128
_RESIDUE_FROM = 16384
# The most bits that `int4_small` spends on an average weight: what the genai builder's int4 does.
_SMALL_BUDGET = 5
# An MLP with a neuron this many times as strong as the mean makes or cancels huge activations. Its
# down projection needs 8 bits and, from the second figure on, so do the matrices before it.
_OUTLIER, _EXTREME_OUTLIER = 12, 64
# The share of all weights that may stay off the integer product, which is far faster, for that.
_MOST_IN_BLOCKS = 0.05


@dataclass(frozen=True)
class Packing:
    """The bits of a code, and the codes that share a scale.

    A `symmetric` block has no zero point: its middle code is 0, and its scale has a sign. With a
    `residue`, what the codes leave out is packed the same way, and read only where it matters.
    `exact` codes hold MXFP4 values without rounding. `integer` rows have one scale each, and
    `block` is the run of inputs that is rotated together. With `huge_inputs`, the matrix stays off
    the integer product, where one scale for a whole token would round the rest away.
    """

    bits: int
    block: int
    symmetric: bool = False
    residue: bool = False
    exact: bool = False
    integer: bool = False
    huge_inputs: bool = False
    kept: Kept | None = None  # the checkpoint's own integers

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


def choose_packings(
    model: Model,
    target: Target,
    outliers: Mapping[Weight, float] | None = None,
    *,
    calibrated: bool = False,
) -> dict[Weight, Packing]:
    """The matrices that are quantised, and how.

    `outliers` has, for the matrices before MLPs' activations, the largest mean square of a row as a
    multiple of the whole matrix's.
    """
    tensors = [tensor for program in model.programs for tensor in program.tensors]
    tables = {tensor.op.table for tensor in tensors if isinstance(tensor.op, Lookup)}
    # Indices have no width.
    columns = {w: t.inputs[0].width or t.width for t in tensors if (w := matrix_of(t))}
    stacks = {w: t.op for t in tensors if isinstance(t.op, Experts) for w in _matrices(t)}
    backend, heads = BACKENDS[target.provider], heads_of(model)
    weight_only = not backend.quantised_in_f32
    long_blocks = _in_long_blocks(model, target, columns, calibrated=calibrated)
    multiplied = {t.op.weight for t in tensors if weight_only and isinstance(t.op, Linear)}

    def packing(weight: Weight, quant: Quant) -> Packing:
        if weight in stacks:
            return _expert_packing(stacks[weight], quant, target)
        if quant == "int8_fast" and weight not in tables and weight not in heads:
            return Packing(8, _RUN, integer=True)
        own = _packing(quant, columns[weight], weight in tables, target, long=weight in long_blocks)
        return _for_weight_only_gemm(own, columns[weight]) if weight in multiplied else own

    if weight_only and "int8_fast" in (target.quant, *(q for _, q in target.quant_overrides)):
        message = f"`int8_fast` needs the CPU's integer product, which {backend.label} lacks"
        raise error(message, hint="use `int8`")
    overrides = dict(_for_experts(tensors, target)) | _overrides([*stacks, *columns], target)
    decoder = (weight for tensor in model.decoder.tensors for weight in _matrices(tensor))
    quants = dict.fromkeys(decoder, target.quant) | overrides
    packings = {w: packing(w, quant) for w, quant in quants.items() if quant != "none"}
    if target.quant in FOUR_BIT_QUANTS:
        sensitive = [*_last_layer(model), *_with_outliers(model, outliers or {})]
        if target.quant == "int4":
            sensitive += _tables_and_caches(model)
        wider = {w: packing(w, "int8") for w in sensitive if w not in overrides}
        if target.quant != "int4":  # the budget must not part an expert's two matrices
            wider = _affordable(
                model, {w: p for w, p in wider.items() if w not in stacks}, packings
            )
        packings |= wider
    if target.quant in (*FOUR_BIT_QUANTS, "int8_fast") and not weight_only:
        for down in _with_huge_inputs(model, outliers or {}):
            if down not in overrides and packings[down].bits == 8:
                packings[down] = replace(_long_bytes(columns[down]), huge_inputs=True)
    for head in _split_heads(model, target):
        if head not in overrides:
            block = 64 if _takes_long_blocks(columns[head], table=True) else 32
            packings[head] = Packing(4, block, symmetric=True, residue=True)
    if target.quant != "none":
        eight: Quant = "int8_fast" if target.quant == "int8_fast" else "int8"
        packings |= {w: packing(w, eight) for w in _of_tower(model) if w not in overrides}
    for weight in (weight for weight in (*stacks, *columns) if weight.name in model.kept):
        kept = model.kept[weight.name]
        # A scale may be repeated, and the weight-only kernel takes only symmetric blocks of 32.
        block = min(kept.block, 32) if weight in multiplied and kept.symmetric else kept.block
        packings[weight] = Packing(kept.bits, block, kept.symmetric, kept=kept)
    return packings


def _of_tower(model: Model) -> list[Weight]:
    """An image tower's matrices, but for the one that reads the pixels.

    They multiply many rows at once, so 4 bits would save no time.
    """
    tensors = model.media.image.program.tensors if model.media and model.media.image.groups else ()
    return [tensor.op.weight for tensor in tensors if isinstance(tensor.op, Linear)][1:]


def keeping(spec: Spec, options: Options, found: Mapping[str, Kept]) -> Spec:
    """The spec with those of a checkpoint's integers that its target keeps.

    They are kept if it states no `quant`, or their own.
    """
    model, target = spec.model, spec.target
    if not found:
        return spec
    own = _quant(min(kept.bits for kept in found.values()))
    unstated = options.get("quant") is None and "quant" not in spec.spans

    def is_kept(name: str, kept: Kept) -> bool:
        overrides = (q for pattern, q in target.quant_overrides if fnmatchcase(name, pattern))
        if override := next(overrides, None):
            return override == _quant(kept.bits)
        return unstated or target.quant == own

    wanted = {name: kept for name, kept in found.items() if is_kept(name, kept)}
    model = replace(model, kept=_keepable(model, wanted))
    if unstated and model.kept:  # it is a quantised build, whose other matrices stay floats
        overrides = (*target.quant_overrides, ("*", "none"))
        target = replace(target, quant=own, quant_overrides=overrides)
    return replace(spec, model=model, target=target)


def _quant(bits: int) -> Quant:
    return "int4" if bits == 4 else "int8"


def _keepable(model: Model, found: Mapping[str, Kept]) -> dict[str, Kept]:
    """Those of a checkpoint's integers that products and lookups can read. Routers stay dense."""
    tensors = [tensor for program in model.programs for tensor in program.tensors]
    kept = {w.name: found[w.name] for t in tensors for w in _matrices(t) if w.name in found}
    for tensor in tensors:
        if isinstance(tensor.op, Experts):
            for weight in _linears_before([tensor.inputs[1]]):
                kept.pop(weight.name, None)
        elif isinstance(tensor.op, Lookup) and (own := kept.get(tensor.op.table.name)):
            misread = own.bits == 4 and not _can_be_looked_up(tensor.width, own.block)
            if own.order or misread:
                del kept[tensor.op.table.name]
    return kept


def _packing(
    quant: Quant, columns: int, table: bool, target: Target, *, long: bool = False
) -> Packing:
    """Zero points slow the CPU's kernel by up to a fifth, and its time follows the block count."""
    if quant in FOUR_BIT_QUANTS:
        if long and _takes_long_blocks(columns, table):
            return Packing(4, 64, symmetric=True)
        for block in (32, 16, 64, 128):
            if not table or _can_be_looked_up(columns, block):
                return Packing(4, block, symmetric=True)
    if target.quant not in FOUR_BIT_QUANTS:
        return Packing(8, 32)
    return _long_bytes(columns)


def _long_bytes(columns: int) -> Packing:
    """Beside 4-bit errors, those of long 8-bit blocks do not count. Padding would be read too."""
    blocks = (n for n in (128, 64) if columns >= _LONG_BLOCKS_FROM and columns % n == 0)
    return Packing(8, next(blocks, 32), symmetric=True)


def _for_weight_only_gemm(packing: Packing, columns: int) -> Packing:
    """That kernel takes only symmetric blocks of 32. Others are unpacked in each step."""
    return packing if columns % 64 else Packing(packing.bits, 32, symmetric=True)


def _expert_packing(op: Experts, quant: Quant, target: Target) -> Packing:
    """The fused operator wants no zero points, and one length of block for both matrices."""
    if op.mxfp4 and quant == "int8":
        return Packing(8, MXFP4_BLOCK, symmetric=True, exact=True)
    long = quant == "int4_small"
    both = [_packing(quant, stack.inputs, False, target, long=long) for stack in (op.up, op.down)]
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


def _in_long_blocks(
    model: Model, target: Target, columns: Mapping[Weight, int], *, calibrated: bool
) -> set[Weight]:
    """Those that lose least by it, as far as the build's accuracy can spare."""
    tensors, small = model.decoder.tensors, target.quant == "int4_small"
    chosen = {t.op.table for t in tensors if small and isinstance(t.op, Lookup)}
    if BACKENDS[target.provider].costly_blocks:
        chosen |= {up for ups, _ in mlps(model.decoder) for up in ups}
        if small and calibrated:
            attends = (t for t in tensors if isinstance(t.op, Attend))
            return chosen | {*_linears_before([x for t in attends for x in t.inputs])}
    return {w for w in chosen if not small or columns[w] >= 2 * _LONG_BLOCKS_FROM}


def _with_outliers(model: Model, outliers: Mapping[Weight, float]) -> Iterator[Weight]:
    """The worst first. A few such MLPs can cause most of a model's error."""
    found = [
        (max(outliers.get(up, 0) for up in ups), ups, down) for ups, down in mlps(model.decoder)
    ]
    for strength, ups, down in sorted(found, key=lambda mlp: -mlp[0]):
        if strength >= _OUTLIER:
            yield down
        if strength >= _EXTREME_OUTLIER:
            yield from ups


def _with_huge_inputs(model: Model, outliers: Mapping[Weight, float]) -> Iterator[Weight]:
    downs = {down for _, down in mlps(model.decoder)}
    left = _MOST_IN_BLOCKS * sum(math.prod(weight.shape) for weight in model.weights)
    for weight in filter(downs.__contains__, _with_outliers(model, outliers)):
        if (left := left - math.prod(weight.shape)) >= 0:
            yield weight


def _can_be_looked_up(columns: int, block: int) -> bool:
    """Before ORT 1.27, an odd number of 4-bit blocks is misread."""
    return -(-columns // block) % 2 == 0


def _split_heads(model: Model, target: Target) -> Iterator[Weight]:
    """Heads that get 4 bits and a residue. Only the likeliest tokens' logits need all 8 bits."""
    if target.quant not in ("int4", "int8_fast") or BACKENDS[target.provider].costly_launches:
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


def _last_layer(model: Model) -> Iterator[Weight]:
    """The matrices after the last mixing of tokens. No layer is left to dilute their errors."""
    for tensor in reversed(model.decoder.tensors):
        if tensor.op.mixes_rows:
            return
        yield from _matrices(tensor)


def _tables_and_caches(model: Model) -> Iterator[Weight]:
    """The tables, and what makes keys and values. Their errors cost much for their size."""
    tensors = model.decoder.tensors
    yield from (t.op.table for t in tensors if isinstance(t.op, Lookup))
    attends = (t for t in tensors if isinstance(t.op, Attend))
    yield from _linears_before([cached for t in attends for cached in t.inputs[1:]])


def _linears_before(ends: list[Tensor]) -> Iterator[Weight]:
    seen = set()
    while ends:
        tensor = ends.pop()
        if isinstance(tensor.op, Linear):
            yield tensor.op.weight
        elif tensor not in seen and not isinstance(tensor.op, LowRank):
            seen.add(tensor)
            ends += tensor.inputs
