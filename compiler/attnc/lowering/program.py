"""The tensor programs as emitted: an instruction for each tensor, with every choice made."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from attnc.ir import program as p
from attnc.ir.model import Model
from attnc.lowering.attention.schedule import GroupPlan
from attnc.lowering.step import StepPlan
from attnc.lowering.storage import Storage
from attnc.options import DType, Logits
from attnc.planning.decisions import Decision

Number = DType | Literal["i64"]


@dataclass(frozen=True)
class Copy:
    """Its one input, unchanged."""


@dataclass(frozen=True)
class PackedAttend:
    """An `Attend` whose one input is multiplied by the product that holds exactly Q, K and V.

    `query` is that product's first linear. Any `norms` are those of the heads of Q, K and V.
    """

    attend: p.Attend
    query: p.Tensor
    norms: tuple[p.Norm, ...] = ()


@dataclass(frozen=True)
class Instruction:
    """How `tensor` is computed: by its own operation and inputs, or by a fused one and others.

    Numbers are read as `compute`, and the result is an `element`. With `last_only`, it is computed
    for each sequence's last token alone. The inputs at the indices `f32_inputs` are read as f32.
    """

    tensor: p.Tensor
    op: object
    inputs: tuple[p.Tensor, ...]
    compute: Number
    element: Number
    last_only: bool = False
    f32_inputs: tuple[int, ...] = ()


@dataclass(frozen=True)
class LoweredModel:
    """What the rules for a whole model rewrite."""

    model: Model = field(repr=False)
    logits: Logits
    groups: tuple[GroupPlan, ...] = field(repr=False)
    storage: Storage
    step: StepPlan
    instructions: Mapping[p.Tensor, Instruction] = field(repr=False)
    session_options: Mapping[str, object]
    decisions: tuple[Decision, ...]
    relies_on: tuple[str, ...] = ()

    @cached_property
    def readers(self) -> Counter[p.Tensor]:
        return Counter(x for tensor in self.instructions for x in tensor.inputs)

    def with_instructions(self, changed: Mapping[p.Tensor, Instruction]) -> LoweredModel:
        return replace(self, instructions={**self.instructions, **changed})
