"""Joins a residual sum and the RMS norm that reads it into one contrib node."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from attnc.ir import program as p
from attnc.lowering.program import Instruction, LoweredModel
from attnc.lowering.rules import Rule
from attnc.planning.decisions import Obstacle, lacks, without_contrib
from attnc.planning.request import Request

_CAPABILITY = "skip_norm"


@dataclass(frozen=True)
class SkipNorm:
    """The sum of its two inputs, from a node that also computes `norm` of it.

    Unless the sum has another reader, the node does not give it: ORT would never free it.
    """

    norm: p.Norm
    gives_sum: bool


@dataclass(frozen=True)
class NormOfSkip:
    """The other result of the `SkipNorm` that made its one input."""


def _pairs(lowered: LoweredModel) -> dict[p.Tensor, p.Tensor]:
    """Each sum that can be fused, and its first such norm."""
    pairs: dict[p.Tensor, p.Tensor] = {}
    for tensor in lowered.model.decoder.tensors:
        norm = lowered.instructions[tensor]
        if isinstance(norm.op, p.Norm) and _fits(lowered.instructions[norm.inputs[0]], norm):
            pairs.setdefault(norm.inputs[0], tensor)
    return pairs


def _fits(total: Instruction, norm: Instruction) -> bool:
    op, width = norm.op, total.tensor.width
    assert isinstance(op, p.Norm)
    return (
        total.op == p.Elementwise("+")
        and all(x.width == width and x.has_rows for x in total.inputs)
        and (op.kind, op.per) == ("rms", width)
        and op.weight is not None
        and total.last_only == norm.last_only
        # The node has one type. In 16 bits, that would round an f32 result or `offset + weight`,
        # unless the norm computes in them already.
        and (
            total.element in ("f32", norm.compute)
            or (norm.element == total.element and not op.offset)
        )
    )


def _fuse(request: Request, lowered: LoweredModel) -> LoweredModel:
    fused = {}
    for total, norm in _pairs(lowered).items():
        assert isinstance(norm.op, p.Norm)
        op = SkipNorm(norm.op, gives_sum=lowered.readers[total] > 1)
        first = fused[total] = replace(lowered.instructions[total], op=op)
        fused[norm] = replace(lowered.instructions[norm], op=NormOfSkip(), compute=first.element)
    return replace(lowered.with_instructions(fused), relies_on=(*lowered.relies_on, _CAPABILITY))


def _against(request: Request, lowered: LoweredModel) -> Iterator[Obstacle]:
    yield not _pairs(lowered), "no RMS norm reads a residual sum of its own type"
    yield from lacks(request, _CAPABILITY)
    yield without_contrib(request)


SKIP_NORMS: Rule[LoweredModel] = Rule(
    "skip_norms",
    "a residual sum and the norm that reads it are one launch",
    _fuse,
    obstacles=_against,
)
