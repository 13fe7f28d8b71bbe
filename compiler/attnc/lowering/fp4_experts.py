"""Keeps MXFP4 experts in four bits, where the fused operator can read them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace

from attnc.lowering.experts import FusedExperts
from attnc.lowering.program import LoweredModel
from attnc.lowering.rules import Rule
from attnc.lowering.storage import Blob, Quantised, Stored
from attnc.planning.decisions import Obstacle
from attnc.planning.request import Request


@dataclass(frozen=True)
class Fp4(Quantised):
    """Each expert's codes are [in, out / 2], with an even output in a byte's low half.

    Its scales are [out, blocks], and each is the exponent of a power of two.
    """

    @property
    def outputs(self) -> int:
        return 2 * self.codes.shape[1]


def _is_mxfp4(matrix: Stored) -> bool:
    return isinstance(matrix, Quantised) and matrix.exact


def _narrowed(matrix: Stored, experts: int) -> Fp4:
    assert isinstance(matrix, Quantised)
    shape = (experts * matrix.columns, matrix.codes.shape[0] // experts // 2)
    same = Fp4(**{field.name: getattr(matrix, field.name) for field in fields(matrix)})
    scales = replace(matrix.scales, element="e8")
    return replace(same, codes=Blob(matrix.codes.name, "u8", shape), scales=scales, bits=4)


def _rewrite(request: Request, lowered: LoweredModel) -> LoweredModel:
    storage = lowered.storage
    new: dict[object, Stored] = {
        matrix: _narrowed(matrix, stored.count)
        for stored in storage.experts.values()
        for matrix in (stored.up, stored.down)
    }
    items = tuple(new.get(item, item) for item in storage.items)
    experts = {t: replace(e, up=new[e.up], down=new[e.down]) for t, e in storage.experts.items()}
    return replace(lowered, storage=replace(storage, items=items, experts=experts))


def _obstacles(request: Request, lowered: LoweredModel) -> Iterator[Obstacle]:
    for tensor, stored in lowered.storage.experts.items():
        op = lowered.instructions[tensor].op
        yield not isinstance(op, FusedExperts), "the experts are not fused"
        swiglu = isinstance(op, FusedExperts) and op.activation.name == "swiglu"
        yield not swiglu, "the operator has only SwiGLU for them"
        yield not all(map(_is_mxfp4, (stored.up, stored.down))), "some experts are not MXFP4"


FP4_EXPERTS: Rule[LoweredModel] = Rule(
    "fp4_experts",
    "MXFP4 experts stay in four bits, which halves their memory and the bytes that a token reads",
    _rewrite,
    match=lambda lowered: any(_is_mxfp4(e.up) for e in lowered.storage.experts.values()),
    obstacles=_obstacles,
    requires=("qmoe_fp4",),
)
