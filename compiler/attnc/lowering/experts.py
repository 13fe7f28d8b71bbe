"""Chooses between the split form of a mixture of experts and the fused operator."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from attnc.backends.registry import HOST
from attnc.diagnostics import Diagnostic, warning
from attnc.ir import program as p
from attnc.ir import runs
from attnc.ir.experts import Experts
from attnc.lowering.activations import KnownActivation, recognise
from attnc.lowering.program import Instruction, LoweredModel
from attnc.lowering.rules import Rule
from attnc.lowering.storage import Quantised, StoredExperts
from attnc.planning.decisions import Obstacle, lacks
from attnc.planning.request import Request

# The kernels read weights in tiles of this many columns: quantised ones, and dense ones.
_QUANTISED_TILE, _DENSE_TILE = 64, 16
# ORT maps each weight by itself. Linux allows 65,530 maps by default, and a process needs others.
_MOST_MAPS = 60_000


@dataclass(frozen=True)
class FusedExperts:
    """MoE or QMoE, whose own router is a softmax over the best scores.

    Where the spec's is that too, the operator `routes`, and its inputs are x and the scores.
    Otherwise the graph does: the operator gets a row for each choice, with its expert marked.
    With `int8_inputs` it rounds its inputs as MatMulNBits does.
    """

    experts: Experts
    activation: KnownActivation
    routes: bool
    int8_inputs: bool


def capture_obstacle(lowered: LoweredModel) -> str | None:
    """Why the experts rule out graph capture, if they do."""
    if any(isinstance(i.op, Experts) for i in lowered.instructions.values()):
        return "the split form of experts reads its row counts back from the device"
    return None


def expert_limits(lowered: LoweredModel) -> Iterator[str]:
    for gap in HOST.gaps_in(lowered.relies_on):
        yield (
            f"The CPU provider cannot run this build, since {gap.reason}. For one that it can, "
            f"compile with `--without {gap.rule}`."
        )


def expert_warnings(lowered: LoweredModel) -> Iterator[Diagnostic]:
    split = (stored for i, _, stored in _layers(lowered) if isinstance(i.op, Experts))
    maps = sum(stored.count * len((*stored.up.blobs, *stored.down.blobs)) for stored in split)
    if maps > _MOST_MAPS:
        yield warning(
            f"the experts are {maps:,} tensors, which is more than Linux lets ORT map by default",
            hint="if loading fails with `std::bad_alloc`, run `sysctl vm.max_map_count=1048576`",
        )


def _layers(lowered: LoweredModel) -> Iterator[tuple[Instruction, Experts, StoredExperts]]:
    for tensor, stored in lowered.storage.experts.items():
        assert isinstance(tensor.op, Experts)
        yield lowered.instructions[tensor], tensor.op, stored


def _capabilities(request: Request, op: Experts, stored: StoredExperts) -> Iterator[str]:
    yield from ["qmoe_int8_inputs"] * request.backend.quantised_in_f32
    yield "qmoe" if isinstance(stored.up, Quantised) else "moe"
    if (known := recognise(op.activate, gated=op.gated)) and known.name != "swiglu":
        yield "moe_activations"


def _obstacles(request: Request, lowered: LoweredModel) -> Iterator[Obstacle]:
    for instruction, op, stored in _layers(lowered):
        unknown = not recognise(op.activate, gated=op.gated)
        yield unknown, "the operator has only SwiGLU, GeGLU and squared ReLU"
        packings = {
            (matrix.bits, matrix.block) if isinstance(matrix, Quantised) else None
            for matrix in (stored.up, stored.down)
        }
        dense = None in packings and not request.backend.readback_waits
        yield dense, "in floats the split form is as fast, and it is standard"
        yield len(packings) > 1, "an expert's two matrices are quantised differently"
        tile = _DENSE_TILE if packings == {None} else _QUANTISED_TILE
        yield op.up.inputs % tile or op.down.inputs % tile, f"a width is no multiple of {tile}"
        for matrix in (m for m in (stored.up, stored.down) if isinstance(m, Quantised) and m.kept):
            yield matrix.order, "the checkpoint's experts have act-order"
            yield matrix.block < 32, "the checkpoint's groups are shorter than 32"
            yield matrix.columns % matrix.block, "the checkpoint's last group is short"
            odd = matrix.zeros and matrix.bits == 4 and matrix.scales.shape[1] % 2
            yield odd, "the operator reads 4-bit zero points in pairs, and their number is odd"
        wide = packings != {None} and instruction.compute != request.target.dtype
        yield wide, "quantised experts are in an `in_f32` region"
        yield from lacks(request, *_capabilities(request, op, stored))


def _fuse(request: Request, lowered: LoweredModel) -> LoweredModel:
    fused, relies_on = {}, set(lowered.relies_on)
    if not any(isinstance(each.matrix, Quantised) for each in lowered.storage.products.values()):
        relies_on.discard("matmul_nbits")  # only the split form needed it
    for instruction, op, stored in _layers(lowered):
        activation = recognise(op.activate, gated=op.gated)
        assert activation
        _, scores, weights = instruction.inputs
        routes = not op.weighs_input and _is_softmax_of_best(weights, scores, op.active)
        if routes:
            instruction = replace(instruction, inputs=instruction.inputs[:2], f32_inputs=())
        whole = FusedExperts(op, activation, routes, request.backend.quantised_in_f32)
        fused[instruction.tensor] = replace(instruction, op=whole)
        relies_on.update(_capabilities(request, op, stored))
    return replace(lowered.with_instructions(fused), relies_on=tuple(sorted(relies_on)))


def _is_softmax_of_best(weights: p.Tensor, scores: p.Tensor, active: int) -> bool:
    """Whether they are `s / sum(s * top_k(scores, active))`, where s is `softmax(scores)`."""
    if weights.op != p.Elementwise("/"):
        return False
    (shares, total), count = weights.inputs, scores.width
    if (shares.op, shares.inputs, total.op) != (runs.Softmax(count), (scores,), runs.Sum(count)):
        return False
    (chosen,) = total.inputs
    factors = {(x.op, x.inputs) for x in chosen.inputs}
    wanted = {(shares.op, (scores,)), (runs.TopK(active, count), (scores,))}
    return chosen.op == p.Elementwise("*") and factors == wanted


FUSED_EXPERTS: Rule[LoweredModel] = Rule(
    "fused_experts",
    "one operator runs a layer's experts, and no count is read back from the device",
    _fuse,
    match=lambda lowered: bool(lowered.storage.experts),
    obstacles=_obstacles,
)
