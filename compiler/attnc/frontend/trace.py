"""The record of running a decoder or an encoder on symbolic inputs."""

from __future__ import annotations

from dataclasses import dataclass, field

from attnc.diagnostics import Span, error
from attnc.frontend.kinds import TENSOR, Given
from attnc.ir.indices import Indices
from attnc.ir.program import Constant, Op, Program, Tensor
from attnc.ir.runs import Numbers


@dataclass
class Trace:
    """The tensors made so far, each with the place in a user's file that led to it.

    A decoder with media has `levels` of features, which `with_media` makes into `features`.
    """

    levels: int = 0
    features: Tensor | None = None
    places: dict[Tensor, Span] = field(default_factory=dict)
    inputs: dict[str, Tensor] = field(default_factory=dict)
    exact: set[Tensor] = field(default_factory=set)

    @property
    def of_patches(self) -> bool:
        return "pixels" in self.inputs

    def is_exact(self, op: Op, inputs: tuple[Tensor, ...]) -> bool:
        """Whether a tensor comes from positions and constants alone, and so stays f32."""
        if isinstance(op, Indices):
            return False
        known = [x in self.exact or isinstance(x.op, Constant) for x in inputs]
        return isinstance(op, Numbers) or (bool(known) and all(known))

    def program(self, result: Given, what: str) -> Program:
        """Only what the result depends on."""
        needed = {TENSOR.take(result, f"the result of {what}")}
        tensors = []
        for tensor in reversed(self.places):
            if tensor in needed:
                needed.update(tensor.inputs)
                tensors.append(tensor)
        if len(tensors) < len(needed):
            raise error(f"{what} uses a tensor that does not come from its inputs", result.span)
        return Program(tuple(reversed(tensors)))
