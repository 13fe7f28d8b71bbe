"""A probe of MoE or QMoE, laid out as attnc's graphs lay it out."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from attnc.runtime.probing.models import Array, NodeCase

_TOKENS, _EXPERTS, _WIDTH, _BLOCK = 3, 4, 64, 32
# Far from the constants of any published model, which some kernels have built in.
_ALPHA, _BETA, _LIMIT = 0.5, 2.0, 1.0


def experts_case(
    random: np.random.Generator,
    typed: Callable[[Any], Array],
    activation: str,
    bits: int | None,
    active: int,
    zero_points: bool = False,
) -> NodeCase:
    """`typed` rounds an array to the dtype. Without `bits` the weights are dense."""
    zeros: list[Array] = []

    def packed(codes: Array) -> Array:
        return codes if bits == 8 else codes[..., ::2] | codes[..., 1::2] << 4

    def projection(outputs: int) -> tuple[list[Array], Array, Array]:
        """The operator's inputs, and the matrices and biases that they stand for."""
        top = 2 ** (bits or 4)
        codes = random.integers(0, top, (_EXPERTS, outputs, _WIDTH)).astype(np.uint8)
        scales = typed(random.normal(0, 0.4 / top, (_EXPERTS, outputs, _WIDTH // _BLOCK)))
        middle = np.full(scales.shape, top // 2)
        if zero_points:
            middle += random.integers(-top // 4, top // 4, scales.shape)
            zeros.append(packed(middle.astype(np.uint8)))
        levels = codes - middle.repeat(_BLOCK, axis=-1)
        matrices = levels * scales.astype(np.float64).repeat(_BLOCK, axis=-1)
        bias = typed(random.normal(0, 0.3, (_EXPERTS, outputs)))
        given = [packed(codes), scales] if bits else [typed(matrices)]
        return [*given, bias], matrices, bias.astype(np.float64)

    gated = activation != "relu2"
    x = typed(random.normal(size=(_TOKENS, _WIDTH)))
    scores = np.array([random.permutation(_EXPERTS) for _ in x]) / 2
    first, up, up_bias = projection(_WIDTH * (1 + gated))
    second, down, down_bias = projection(_WIDTH)
    inner = _activated(np.einsum("eoi,ti->teo", up, x.astype(np.float64)) + up_bias, activation)
    results = np.einsum("eoi,tei->teo", down, inner) + down_bias
    shares = np.exp(scores) * (scores >= np.sort(scores)[:, -active, None])
    right = np.einsum("te,teo->to", shares / shares.sum(axis=1, keepdims=True), results)

    attributes: dict[str, Any] = {"k": active, "normalize_routing_weights": 1}
    attributes |= {"activation_type": activation, "swiglu_fusion": int(gated)}
    if activation == "swiglu":
        attributes |= {"activation_alpha": _ALPHA, "activation_beta": _BETA, "swiglu_limit": _LIMIT}
    if bits:
        attributes |= {"expert_weight_bits": bits, "block_size": _BLOCK, "weights_prepacked": 0}
    inputs = [x, typed(scores), *first, *second, *([None] * 3 + zeros if zeros else ())]
    op, constants = "QMoE" if bits else "MoE", range(2, len(inputs))
    return NodeCase(
        op, inputs, [typed(right)], attributes, domain="com.microsoft", constants=constants
    )


def _activated(x: Array, activation: str) -> Array:
    gate, up = x[..., ::2], x[..., 1::2]
    result: Array
    if activation == "relu2":
        result = np.maximum(x, 0) ** 2
    elif activation == "geglu":
        result = gate * (1 + np.tanh(math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3))) / 2 * up
    else:
        gate = np.minimum(gate, _LIMIT)
        result = gate / (1 + np.exp(-_ALPHA * gate)) * (up.clip(-_LIMIT, _LIMIT) + _BETA)
    return result
