"""What a reference computes on its way to the logits."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass, field

import numpy as np

from attnc.ir.program import Linear, Program, Tensor
from attnc.runtime.session import Array

EMBEDDING = -1  # in place of a layer's number

_SKETCH_WIDTH = 24


@functools.cache
def projection(width: int) -> Array:
    """A random projection keeps the distance between two rows, to within a third or so."""
    return np.random.default_rng(0).standard_normal((width, _SKETCH_WIDTH), np.float32)


@dataclass
class Inside:
    """For one sequence: each layer's output, projected, and the last token's key and value.

    `width` is that of an output before the projection.
    """

    width: int = 0
    outputs: dict[int, Array] = field(default_factory=dict)
    last_key_and_value: dict[int, tuple[Array, Array]] = field(default_factory=dict)

    def add_output(self, layer: int, rows: Array) -> None:
        self.width = rows.shape[-1]
        self.outputs[layer] = rows.reshape(-1, self.width) @ projection(self.width)

    def add_cache(self, layer: int, keys: Array, values: Array) -> None:
        """Both are [heads, tokens, width]."""
        self.last_key_and_value[layer] = keys[:, -1].copy(), values[:, -1].copy()


def layer_outputs(program: Program) -> dict[Tensor, int]:
    """The embedding and each layer's output. A layer is known by the number in its names."""
    layers: dict[Tensor, int] = {}
    for tensor in program.tensors:
        names = [tensor.path, *(weight.name for weight in tensor.op.weights)]
        inherited = [layers[x] for x in tensor.inputs if x in layers and not tensor.op.weights]
        if number := re.search(r"\b\d+\b", " ".join(names)):
            layers[tensor] = int(number[0])
        elif inherited:
            layers[tensor] = max(inherited)
    products = [tensor for tensor in program.tensors if isinstance(tensor.op, Linear)]
    width = products[-1].inputs[0].width if products else None  # the head reads the last output
    last = {layer: tensor for tensor, layer in layers.items() if tensor.width == width}
    entering = [x for tensor in layers for x in tensor.inputs if x.width == width]
    return dict.fromkeys(entering[:1], EMBEDDING) | {t: layer for layer, t in last.items()}
