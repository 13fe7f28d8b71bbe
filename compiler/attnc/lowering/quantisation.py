"""How many bits each matrix gets, and in blocks of what length."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase

from attnc.backends.registry import BACKENDS
from attnc.diagnostics import did_you_mean, error
from attnc.ir.model import Model
from attnc.ir.program import Attend, Linear, Lookup, Tensor, Weight
from attnc.options import Quant
from attnc.targets.target import Target

# Longer blocks are smaller and less accurate. A narrower matrix has too few of them.
_LONG_BLOCKS_FROM = 512
# The logits that a head's residue corrects, and the vocabulary from which that saves time.
SHORTLIST = 64
_RESIDUE_FROM = 16384


@dataclass(frozen=True)
class Packing:
    """The bits of a code, and the codes that share a scale.

    A `symmetric` block has no zero point: its middle code is 0, and its scale has a sign. With a
    `residue`, what the codes leave out is packed the same way, and read only where it matters.
    """

    bits: int
    block: int
    symmetric: bool = False
    residue: bool = False


def matrix_of(tensor: Tensor) -> Weight | None:
    """The weight of a linear or the table of a lookup."""
    if isinstance(tensor.op, Linear):
        return tensor.op.weight
    return tensor.op.table if isinstance(tensor.op, Lookup) else None


def choose_packings(model: Model, target: Target) -> dict[Weight, Packing]:
    """The matrices that are quantised, and how."""
    quants = _choose_quants(model, target)
    tensors = [tensor for program in model.programs for tensor in program.tensors]
    tables = {tensor.op.table for tensor in tensors if isinstance(tensor.op, Lookup)}
    packings = {}
    for tensor in tensors:
        if (weight := matrix_of(tensor)) and quants[weight] != "none":
            columns = tensor.inputs[0].width or tensor.width  # indices have no width
            packings[weight] = _packing(quants[weight], columns, weight in tables, target)
    return packings | dict.fromkeys(_split_heads(model, target), Packing(4, 32, True, True))


def _packing(quant: Quant, columns: int, table: bool, target: Target) -> Packing:
    if quant == "int4":
        if not table:  # zero points slow the CPU's 4-bit kernel by an eighth
            return Packing(4, 32, symmetric=True)
        for block in (32, 16, 64, 128):
            if _can_be_looked_up(columns, block):
                return Packing(4, block)
    # Beside 4-bit errors, those of long 8-bit blocks do not count. Padding would be read too.
    long = target.quant == "int4" and columns >= _LONG_BLOCKS_FROM
    return Packing(8, next((n for n in (128, 64) if long and columns % n == 0), 32))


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
            chosen = any(fnmatchcase(op.weight.name, name) for name, _ in target.quant_overrides)
            fits = tensor.width >= _RESIDUE_FROM and _can_be_looked_up(tensor.inputs[0].width, 32)
            if fits and not chosen:
                yield op.weight


def _choose_quants(model: Model, target: Target) -> dict[Weight, Quant]:
    """An override decides. Otherwise the decoder gets the target's `quant`, and encoders none."""
    quants: dict[Weight, Quant] = {}
    for program in model.programs:
        for weight in filter(None, map(matrix_of, program.tensors)):
            quants.setdefault(weight, target.quant if program is model.decoder else "none")
    if target.quant == "int4":
        quants.update(dict.fromkeys(_sensitive(model), "int8"))
    for pattern, quant in reversed(target.quant_overrides):
        matched = [weight for weight in quants if fnmatchcase(weight.name, pattern)]
        if not matched:
            raise error(
                f"the pattern `{pattern}` in `quant_overrides` matches no matrix of the model",
                hint=did_you_mean(pattern, (weight.name for weight in quants))
                or f"a pattern must match a whole name, such as `{next(reversed(quants)).name}`",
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
        elif (weight := matrix_of(tensor)) and (last or isinstance(tensor.op, Lookup)):
            yield weight
    yield from _linears_before(cached)


def _linears_before(ends: list[Tensor]) -> Iterator[Weight]:
    seen = set()
    while ends:
        tensor = ends.pop()
        if isinstance(tensor.op, Linear):
            yield tensor.op.weight
        elif tensor not in seen:
            seen.add(tensor)
            ends += tensor.inputs
