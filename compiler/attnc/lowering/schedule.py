"""Which kernel reads a group's cache in each kind of step."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, Literal

from attnc.backends.kernels import Prediction
from attnc.lowering.rules import Phase
from attnc.planning.caches import CachePlan

# What a head gains so that Attention can have sinks. The fused kernels need a multiple of 8.
SINK_CHANNELS = 8


@dataclass(frozen=True)
class When:
    """The steps that a kernel takes: those within every bound that is given."""

    keys_below: int | None = None
    share_below: Fraction | None = None  # of the buffer's slots that are live
    slots_at_most: int | None = None
    queries_above: int | None = None


@dataclass(frozen=True)
class Kernel:
    """One way to attend. `name` names its branch in the graph.

    `MatMul` stands for plain operators that equal Attention. `folded` query heads are rows of their
    KV head. Without a mask, the operator's own rule applies. `keys` says whether the live slots are
    first copied out of the buffer, and by what. `products` is the order of MatMul's operands.
    """

    name: str
    operator: Literal["Attention", "MatMul", "GroupQueryAttention"]
    folded: bool = False
    masked: bool = True
    keys: Literal["all", "sliced", "gathered", "tiles"] = "all"
    products: Literal["queries_first", "keys_first", "vectors"] = "queries_first"
    expanded: bool = False  # K and V are copied for each query head
    unfused: bool = False  # the scores are an output, which takes Attention to plain products
    tile: int | None = None  # queries at a time
    when: When | None = None


@dataclass(frozen=True)
class Schedule:
    """In each phase, the first kernel whose `when` holds is used, and the last takes the rest.

    `dispatch` says how a step of one token reaches `decode`: by an If, or by running both phases
    and selecting one result. With `none`, it takes `prefill`, and `decode` serves only the layers
    that attend for the last token alone. With `static`, no tensor's shape depends on data, as a
    separate device demands; such a schedule can also keep the first tokens beside a window.
    """

    decode: tuple[Kernel, ...]
    prefill: tuple[Kernel, ...]
    dispatch: Literal["none", "branch", "select"] = "none"
    static: bool = False


@dataclass(frozen=True)
class GroupPlan(CachePlan):
    """A cache's plan with its kernels. `kernels` is what ONNX Runtime is expected to run."""

    schedule: Schedule
    kernels: Mapping[Phase, Prediction]

    def scheduled(self, **changes: Any) -> GroupPlan:
        return replace(self, schedule=replace(self.schedule, **changes))

    def changed(self, phase: Phase, **changes: Any) -> GroupPlan:
        """The same change to each kernel of a phase."""
        kernels = self.schedule.decode if phase == "decode" else self.schedule.prefill
        return self.scheduled(**{phase: tuple(replace(k, **changes) for k in kernels)})
