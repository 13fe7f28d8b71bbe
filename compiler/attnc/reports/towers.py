"""The memory that an image tower takes."""

from __future__ import annotations

from attnc.emission.graph import element_bytes
from attnc.ir import patches
from attnc.ir.program import Tensor
from attnc.lowering.plan import Plan
from attnc.lowering.towers import TowerAttention

# Attention keeps Q, K and V by heads, and its result both by heads and by rows.
_COPIES = 2


def bytes_per_token(plan: Plan) -> int:
    """For each token of an image: the most that is alive at once, if none outlives its last use."""
    assert plan.model.media
    encoder = plan.model.media.image
    sides = patches.sides(encoder.program)
    last_use = {x: tensor for tensor in sides for x in tensor.inputs}

    def size(tensor: Tensor) -> float:
        element = plan.instructions[tensor].element
        return max(tensor.width, 1) * element_bytes(element) / sides[tensor] ** 2

    alive = most = 0.0
    for tensor in sides:
        alive += size(tensor)
        scratch = 0.0
        if isinstance(op := plan.instructions[tensor].op, TowerAttention):
            scores = op.group.heads * (op.kernel.tile or 0) * element_bytes("f32")
            own = sum(map(size, tensor.inputs)) + _COPIES * size(tensor)
            scratch = own + scores / sides[tensor] ** 2
        most = max(most, alive + scratch)
        alive -= sum(size(x) for x in set(tensor.inputs) if x.has_rows and last_use[x] is tensor)
    return round(most * encoder.merge**2)
