"""A mixture of experts as nodes: the split form, or the fused operator.

A choice is one of a token's active experts. Choices are numbered token by token.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from attnc.emission.graph import Builder, Element, Value
from attnc.emission.ops.runs import filled
from attnc.emission.ops.weights import INT8_ACTIVATIONS, Weights
from attnc.ir import program as p
from attnc.ir.experts import Experts
from attnc.lowering.experts import FusedExperts
from attnc.lowering.fp4_experts import Fp4
from attnc.lowering.program import Instruction
from attnc.lowering.storage import Dense, Quantised, Stored, StoredExperts

Run = Callable[[Sequence[p.Tensor], dict[str, Value]], Value]


def split_form(
    b: Builder, weights: Weights, run: Run, i: Instruction, op: Experts, *inputs: Value
) -> Value:
    """Sorts the choices by expert, and splits them among a product for each. Most get no rows.

    `run` emits the activation, whose values are f32.
    """
    x, scores, shares = inputs
    stored, inner = weights.of_experts(i.tensor), op.down.inputs
    chosen, shares = _choose(b, op, scores, shares, i.compute)
    experts, order = _sorted(b, b("Reshape", chosen, [-1]))
    # In f32, since not every provider can scatter sums of integers.
    none = b("Expand", b.const(0.0, "f32"), [stored.count])
    counts = b.cast(
        b("ScatterElements", none, experts, filled(b, experts, 1.0), reduction="add"), "i64"
    )

    def project(label: str, rows: Value, matrix: Stored, bias: Dense | None) -> Value:
        with b.scope(label):
            rows = weights.in_order(matrix, rows, experts)
            parts = b.several("Split", stored.count, rows, counts, axis=0)
            products = (
                weights.expert_product(stored, matrix, expert, part, i.compute)
                for expert, part in enumerate(parts)
            )
            rows = b("Concat", *products, axis=0)
            if not bias:
                return rows
            return b("Add", rows, b("Gather", weights.stack(bias.blob, stored, i.compute), experts))

    rows = b("Gather", x, b("Div", order, op.active))
    if op.weighs_input:
        rows = b("Mul", rows, b("Gather", b("Reshape", shares, [-1, 1]), order))
    rows = project("up", rows, stored.up, stored.up_bias)
    rows = rows if i.compute == "f32" else b.cast(rows, "f32")
    halves = [rows]
    if op.gated and stored.interleaved:
        halves = [b("Slice", rows, [first], [2 * inner], [1], [2]) for first in (0, 1)]
    elif op.gated:
        halves = b.several("Split", 2, rows, [inner, inner], axis=1)
    rows = run(op.activate.tensors, {"gate": halves[0], "up": halves[-1]})
    rows = rows if i.compute == "f32" else b.cast(rows, i.compute)
    rows = project("down", rows, stored.down, stored.down_bias)
    _, back = _sorted(b, order)
    return _total(b, op, b("Gather", rows, b("Reshape", back, [-1, op.active])), shares)


def fused_form(
    b: Builder, weights: Weights, i: Instruction, fused: FusedExperts, *inputs: Value
) -> Value:
    op, stored, width = fused.experts, weights.of_experts(i.tensor), i.tensor.width

    def operator(rows: Value, scores: Value, active: int) -> Value:
        operands = [
            *_operands(weights, stored, stored.up, stored.up_bias, i.compute),
            *_operands(weights, stored, stored.down, stored.down_bias, i.compute),
        ]
        zeros = [
            weights.stack(m.zeros, stored) if isinstance(m, Quantised) and m.zeros else None
            for m in (stored.up, stored.down)
        ]
        operands += [None, None, None, *zeros] if any(zeros) else []  # after a third projection
        packed, known = stored.up if isinstance(stored.up, Quantised) else None, fused.activation
        if fp4 := isinstance(packed, Fp4):  # each expert has a scale of its own too
            operands += [None] * 7 + [b.const([1.0] * stored.count, "f32")] * 2
        (result,) = b.several(
            "QMoE" if packed else "MoE",
            1,
            rows,
            scores,
            *operands,
            domain="com.microsoft",
            k=active,
            normalize_routing_weights=1,
            activation_type=known.name,
            activation_alpha=known.alpha,
            activation_beta=known.beta,
            swiglu_limit=known.limit,
            swiglu_fusion=(1 if stored.interleaved else 2) if op.gated else None,
            expert_weight_bits=packed and packed.bits,
            block_size=packed and packed.block,
            weights_prepacked=0 if packed and not fp4 else None,
            quant_type="fp4" if fp4 else None,
            accuracy_level=INT8_ACTIVATIONS if fused.int8_inputs else None,
        )
        return result

    if fused.routes:
        return operator(inputs[0], inputs[1], op.active)
    x, scores, shares = inputs
    chosen, shares = _choose(b, op, scores, shares, i.compute)
    rows = b("Unsqueeze", x, [1])
    if op.weighs_input:
        rows = b("Mul", rows, b("Unsqueeze", shares, [2]))
    else:
        rows = b("Expand", rows, [1, op.active, 1])
    # With one active expert the operator's own weight is 1, so the spec's may have any sign.
    marks = b.cast(b("Equal", b("Reshape", chosen, [-1, 1]), list(range(stored.count))), i.compute)
    rows = operator(b("Reshape", rows, [-1, width]), marks, 1)
    return _total(b, op, b("Reshape", rows, [-1, op.active, width]), shares)


def _operands(
    weights: Weights, stored: StoredExperts, matrix: Stored, bias: Dense | None, element: Element
) -> list[Value | None]:
    """One projection's inputs to the fused operator."""
    added = weights.stack(bias.blob, stored, element) if bias else None
    if isinstance(matrix, Dense):
        return [weights.stack(matrix.blob, stored, element), added]
    return [weights.stack(matrix.codes, stored), weights.stack(matrix.scales, stored), added]


def _choose(
    b: Builder, op: Experts, scores: Value, shares: Value, element: Element
) -> tuple[Value, Value]:
    """Each token's experts and their weights, both [tokens, active], from f32 operands."""
    _, chosen = b.several("TopK", 2, scores, [op.active])
    shares = b("GatherElements", shares, chosen, axis=1)
    return chosen, shares if element == "f32" else b.cast(shares, element)


def _sorted(b: Builder, values: Value) -> list[Value]:
    """A vector in ascending order, and where each element came from."""
    return b.several("TopK", 2, values, b("Shape", values), largest=0)


def _total(b: Builder, op: Experts, results: Value, shares: Value) -> Value:
    """[tokens, active, width] summed to [tokens, width]."""
    if op.weighs_input:
        return b("ReduceSum", results, [1], keepdims=0)
    return b("Squeeze", b("MatMul", b("Unsqueeze", shares, [1]), results), [1])
