"""The NumPy reference for a mixture of experts."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from attnc.ir.experts import Experts, Stack
from attnc.ir.program import Weight
from attnc.runtime.session import Array
from attnc.verification.numpy_rows import among_largest


def mixed(
    op: Experts,
    read: Callable[[Weight], Array],
    activate: Callable[[Mapping[str, Array]], Array],
    x: Array,
    scores: Array,
    weights: Array,
) -> Array:
    """`activate` evaluates the operation's activation on its inputs, by name."""
    stacks = {stack: read(stack.weight) for stack in op.stacks}

    def project(rows: Array, expert: int, matrix: Stack, bias: Stack | None) -> Array:
        own = stacks[matrix][expert].astype(np.float64)
        product: Array = rows @ (own if matrix.transposed else own.T)
        return product + stacks[bias][expert] if bias else product

    chosen, result = among_largest(scores, op.active), np.zeros_like(x)
    for expert in np.flatnonzero(chosen.any(axis=0)).tolist():
        tokens = chosen[:, expert]
        weight = weights[tokens, expert, None]
        before, after = (weight, 1) if op.weighs_input else (1, weight)
        up = project(x[tokens] * before, expert, op.up, op.up_bias)
        inputs = {"up": up}
        if op.gated:
            gate, up = (up[:, ::2], up[:, 1::2]) if op.up.interleaved else np.hsplit(up, 2)
            inputs = {"gate": gate, "up": up}
        result[tokens] += after * project(activate(inputs), expert, op.down, op.down_bias)
    return result
