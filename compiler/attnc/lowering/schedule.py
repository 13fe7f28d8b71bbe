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
    key_tile: int | None = None  # slots that every query head reads before any goes on
    looped: bool = False  # a static schedule's tiles run one after another, not as a batch
    when: When | None = None


@dataclass(frozen=True)
class GqaKernel(Kernel):
    """The settings of a contrib GroupQueryAttention node. It is `masked` by a bias.

    A node that `writes` appends the step to the cache. Another is given a cache that is already
    written, and gives no cache back if it is `read_only`. A `single` node serves only steps of one
    token. One that `counts_pads` is told each row's new tokens, which a batch's later steps need.
    With `shifts`, the cache holds the window in order, which is not the layout of a ring.
    `null_sinks` are sinks of minus infinity, which change the kernel and not the result.
    """

    single: bool = False
    writes: bool = True
    read_only: bool = False
    rotates: bool = False
    counts_pads: bool = False
    causal: bool = True
    window: int | None = None
    shifts: bool = False
    int8: bool = False
    null_sinks: bool = False


@dataclass(frozen=True)
class ContribKernels:
    """Kernels that take the place of a schedule's standard ones.

    `decode` and `prefill` serve the layers that own a cache. `reader` serves one token in the rest.
    """

    decode: GqaKernel | None = None
    prefill: GqaKernel | None = None
    reader: GqaKernel | None = None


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
    contrib: ContribKernels | None = None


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
