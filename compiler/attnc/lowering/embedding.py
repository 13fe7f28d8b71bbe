"""Where the embedding graph of a model with media runs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from attnc.ir import program as p
from attnc.lowering.program import LoweredModel
from attnc.lowering.rules import Rule
from attnc.planning.decisions import Obstacle
from attnc.planning.request import Request


def _tensors(lowered: LoweredModel) -> list[p.Tensor]:
    decoder = lowered.model.decoder
    merge = next(tensor for tensor in decoder.tensors if isinstance(tensor.op, p.WithMedia))
    return decoder.ancestors(merge.inputs[0])


def _obstacles(_: Request, lowered: LoweredModel) -> Iterator[Obstacle]:
    computes = any(t.op.weights and not isinstance(t.op, p.Lookup) for t in _tensors(lowered))
    yield computes, "the embedding is more than a lookup"


def _in_f32(request: Request, lowered: LoweredModel) -> LoweredModel:
    """The CPU has no 16-bit arithmetic, and cannot read a quantised table with bf16 scales."""
    quantised_bf16 = request.target.dtype == "bf16" and request.target.quant != "none"
    steps = (t for t in _tensors(lowered) if t.inputs and t.width)
    return lowered.with_instructions(
        {
            t: replace(lowered.instructions[t], compute="f32")
            for t in steps
            if quantised_bf16 or not isinstance(t.op, p.Lookup)
        }
    )


HOST_EMBEDDING: Rule[LoweredModel] = Rule(
    "host_embedding",
    "tokens are looked up on the CPU, since each of genai's sessions would load a table of its own",
    _in_f32,
    match=lambda lowered: lowered.model.media is not None,
    obstacles=_obstacles,
    requires=("genai_host_embedding",),
)
