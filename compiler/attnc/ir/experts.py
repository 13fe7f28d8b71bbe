"""A mixture of experts: many small MLPs, of which each token runs a few."""

from __future__ import annotations

from dataclasses import dataclass

from attnc.ir.program import Op, Program, Weight

MXFP4_BLOCK = 32  # numbers that share a scale


@dataclass(frozen=True)
class Stack:
    """One matrix, or one bias, for each expert.

    `weight` is the tensor that holds them all: [experts, out, in], [experts, in, out] if
    `transposed`, or [experts, out] for a bias. A checkpoint may instead have a tensor for each
    expert and projection, under the names in `each`, as (text before the number, text after it).

    Gate and up are two projections in one stack. It holds one and then the other, or alternates
    their outputs if `interleaved`.
    """

    digest_name = "stack"
    weight: Weight
    each: tuple[tuple[str, str], ...]
    transposed: bool = False
    interleaved: bool = False

    @property
    def count(self) -> int:
        return self.weight.shape[0]

    @property
    def outputs(self) -> int:
        return self.weight.shape[2 if self.transposed else 1]

    @property
    def inputs(self) -> int:
        """1 for a bias."""
        return 1 if len(self.weight.shape) == 2 else self.weight.shape[1 if self.transposed else 2]


@dataclass(frozen=True)
class Experts(Op):
    """Inputs are x, the scores that choose `active` experts, and a weight for each expert.

    An expert is `down(activate(up(x)))`. `activate` has the inputs `gate` and `up`, or `up` alone.
    The result is the sum of the chosen experts' results times their weights. With `weighs_input`,
    the weight multiplies the expert's input instead. With `mxfp4`, the matrices hold MXFP4 values.
    """

    digest_name = "experts"
    active: int
    up: Stack
    activate: Program
    down: Stack
    up_bias: Stack | None = None
    down_bias: Stack | None = None
    weighs_input: bool = False
    mxfp4: bool = False

    mixes_rows = False
    states = ()

    @property
    def gated(self) -> bool:
        return len(self.up.each) == 2

    @property
    def stacks(self) -> tuple[Stack, ...]:
        return tuple(filter(None, (self.up, self.up_bias, self.down, self.down_bias)))

    @property
    def weights(self) -> tuple[Weight, ...]:
        return tuple(stack.weight for stack in self.stacks)
