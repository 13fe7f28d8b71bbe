"""How many bits each matrix gets."""

from __future__ import annotations

from collections.abc import Iterator
from fnmatch import fnmatchcase

from attnc.diagnostics import did_you_mean, error
from attnc.meaning.model import Model
from attnc.meaning.program import Attend, Linear, Lookup, Tensor, Weight
from attnc.options import Quant
from attnc.targets.target import Target


def matrix_of(tensor: Tensor) -> Weight | None:
    """The weight of a linear or the table of a lookup."""
    if isinstance(tensor.op, Linear):
        return tensor.op.weight
    return tensor.op.table if isinstance(tensor.op, Lookup) else None


def choose_quants(model: Model, target: Target) -> dict[Weight, Quant]:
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


def packing(target: Target, quant: Quant, columns: int, looked_up: bool) -> tuple[int, int]:
    """The bits of a code, and the codes in a block."""
    if quant == "int4":
        # Before ORT 1.27, a lookup misreads 4-bit rows that have an odd number of blocks.
        for block in (32, 16, 64, 128):
            if not looked_up or -(-columns // block) % 2 == 0:
                return 4, block
    # The 8-bit parts of an int4 model need little accuracy, and are faster in long blocks.
    return 8, 128 if target.quant == "int4" and columns >= 512 else 32


def heads_of(model: Model) -> set[Weight]:
    """The matrices that make the logits."""
    return set(_linears_before([model.decoder.result]))


def _sensitive(model: Model) -> Iterator[Weight]:
    """The matrices whose errors cost most for their size: tables, the head, keys and values."""
    ends = [model.decoder.result]
    for tensor in model.decoder.tensors:
        if isinstance(tensor.op, Lookup):
            yield tensor.op.table
        elif isinstance(tensor.op, Attend):
            ends += tensor.inputs[1:]
    yield from _linears_before(ends)


def _linears_before(ends: list[Tensor]) -> Iterator[Weight]:
    seen = set()
    while ends:
        tensor = ends.pop()
        if isinstance(tensor.op, Linear):
            yield tensor.op.weight
        elif tensor not in seen:
            seen.add(tensor)
            ends += tensor.inputs
