"""Operations whose state has one size however long the sequence is."""

from __future__ import annotations

from dataclasses import dataclass

from attnc.ir.program import Op, Weight
from attnc.ir.state import State

# The endings of the input names by which onnxruntime-genai finds these states.
CONVOLUTION, RECURRENCE = "conv_state", "recurrent_state"


@dataclass(frozen=True)
class Convolve(Op):
    """A causal convolution of each channel with its own taps. The weight is [channels, 1, taps].

    The last tap meets the token itself. The state is the inputs of the tokens before it.
    """

    layer: int
    weight: Weight
    bias: Weight | None

    digest_name = "convolve"
    mixes_rows = True

    @property
    def states(self) -> tuple[State, ...]:
        channels, _, taps = self.weight.shape
        return (State(self.layer, CONVOLUTION, (taps - 1, channels), None, "replace", False),)

    @property
    def weights(self) -> tuple[Weight, ...]:
        return tuple(filter(None, (self.weight, self.bias)))


@dataclass(frozen=True)
class Recur(Op):
    """A gated linear recurrence. Inputs are query, key, value, decay and, if `delta`, rate.

    Each head has a matrix S. A token scales it by exp(decay), adds key ⊗ update, and reads
    scale · Sᵀ query. The update is the value, or with the delta rule rate · (value - Sᵀ key).
    Neighbouring heads share each of the `key_heads` queries and keys. It always computes in f32.
    """

    layer: int
    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    scale: float
    delta: bool

    digest_name = "recur"
    mixes_rows = True
    weights = ()

    @property
    def states(self) -> tuple[State, ...]:
        shape = (self.heads, self.key_dim, self.value_dim)
        return (State(self.layer, RECURRENCE, shape, "f32", "replace", False),)
