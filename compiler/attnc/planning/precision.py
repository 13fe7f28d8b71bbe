"""How many bits each matrix gets, and in blocks of what length."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase

from attnc.diagnostics import did_you_mean, error
from attnc.meaning.model import Model
from attnc.meaning.program import Activation, Attend, Elementwise, Linear, Lookup, Tensor, Weight
from attnc.options import Quant
from attnc.targets.target import Target

# Longer blocks are faster and less accurate. Narrower matrices would mostly be padding.
_LONG_BLOCKS_FROM = 512


@dataclass(frozen=True)
class Packing:
    """The bits of a code, and the codes that share a scale."""

    bits: int
    block: int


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
            long = columns >= _LONG_BLOCKS_FROM
            blocks = [64 if long and not _reads_activations(tensor) else 32]
            if weight in tables:  # before ORT 1.27, an odd number of 4-bit blocks is misread
                blocks = [n for n in (32, 16, 64, 128) if -(-columns // n) % 2 == 0]
            if quants[weight] == "int4" and blocks:
                packings[weight] = Packing(4, blocks[0])
            else:  # beside 4-bit errors, those of long 8-bit blocks do not count
                packings[weight] = Packing(8, 128 if long and target.quant == "int4" else 32)
    return packings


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


def _reads_activations(linear: Tensor) -> bool:
    """An activation's results, gated or not, have the largest outliers."""
    (source,) = linear.inputs
    factors = source.inputs if isinstance(source.op, Elementwise) else (source,)
    return any(isinstance(factor.op, Activation) for factor in factors)


def _linears_before(ends: list[Tensor]) -> Iterator[Weight]:
    seen = set()
    while ends:
        tensor = ends.pop()
        if isinstance(tensor.op, Linear):
            yield tensor.op.weight
        elif tensor not in seen:
            seen.add(tensor)
            ends += tensor.inputs
