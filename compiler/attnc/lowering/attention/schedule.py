"""The parts of attention, and which of them serve a group in each kind of step."""

from __future__ import annotations

from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, Literal

from attnc.lowering.rules import Phase
from attnc.planning.caches import CachePlan

# What a head gains so that Attention can have sinks. The fused kernels need a multiple of 8.
SINK_CHANNELS = 8

# How a step's keys and values reach the cache. `append` is a Concat. With `kernel` the attention
# node does it, and with `none` the layer borrows another's cache.
Write = Literal["append", "scatter", "ring", "kernel", "none"]

# Which keys a kernel is given.
#   all       the whole cache, in place
#   sliced    those that a query can see, copied out; a ring's come in the order of their positions
#   prefix    as many as the attention mask is long, which is known without reading any data
#   tiles     each tile of queries has its own, and the tiles are a batch
Keys = Literal["all", "sliced", "prefix", "tiles"]


@dataclass(frozen=True)
class When:
    """A test of the step, made on the host. It states one bound."""

    single: bool = False  # each row has one token
    without_blocks: bool = False  # no token is in an image or another run
    queries_above: int | None = None  # in each row
    tokens_above: int | None = None  # in all rows
    live_below: Fraction | None = None  # the share of a group's slots that its queries can see
    length_below: Fraction | None = None  # the attention mask's, as a share of a full buffer's


SINGLE = When(single=True)


@dataclass(frozen=True)
class Kernel:
    """One way to attend, for the steps `when` a test holds. `name` names its branch in the graph.

    `MatMul` stands for plain operators that equal Attention. `folded` query heads are rows of their
    KV head. Without a mask, the operator's own rule applies. `products` is the order of MatMul's
    operands.
    """

    name: str
    operator: Literal["Attention", "MatMul", "GroupQueryAttention"]
    single: bool = False  # it takes one query for each row
    folded: bool = False
    masked: bool = True
    keys: Keys = "all"
    products: Literal["queries_first", "keys_first", "vectors"] = "queries_first"
    expanded: bool = False  # K and V are copied for each query head
    by_token: bool = False  # Q, K and V are [rows, length, width], which spares two transposes
    unfused: bool = False  # the scores are an output, which takes Attention to plain products
    zeroes_empty_rows: bool = False  # a Where does, since Attention would not
    tile: int | None = None  # queries at a time: as a batch if the keys are `tiles`, else in a Loop
    key_tile: int | None = None  # slots that every query head reads before any goes on
    when: When | None = None


@dataclass(frozen=True)
class GqaKernel(Kernel):
    """The settings of a contrib GroupQueryAttention node. It is `masked` by a bias.

    A node that `writes` appends the step to the cache. Another is given a cache that is already
    written, and gives no cache back if it is `read_only`. If its keys are a copy, it appends the
    step to that. One that `counts_pads` is told each row's new tokens, which a batch's later steps
    need. With `shifts`, the cache holds the window in order, which is not the layout of a ring.
    `null_sinks` are sinks of minus infinity, which change the kernel and not the result.
    """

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

    `decode` and `prefill` serve the layers that own a cache. `reader` serves one token in the rest,
    and `window` several tokens over a ring.
    """

    decode: GqaKernel | None = None
    prefill: GqaKernel | None = None
    reader: GqaKernel | None = None
    window: GqaKernel | None = None


@dataclass(frozen=True)
class Schedule:
    """In each phase, the first kernel whose `when` holds is used, and the last takes the rest.

    Unless it is `phased`, a step of one token takes `prefill`, and `decode` serves only the layers
    that attend for the last token alone. If it is `static`, no tensor's shape may depend on data.
    """

    decode: tuple[Kernel, ...]
    prefill: tuple[Kernel, ...]
    phased: bool = False
    static: bool = False
    contrib: ContribKernels | None = None


@dataclass(frozen=True)
class GroupPlan(CachePlan):
    """A cache's plan with its kernels."""

    schedule: Schedule

    def scheduled(self, **changes: Any) -> GroupPlan:
        return replace(self, schedule=replace(self.schedule, **changes))

    def changed(self, phase: Phase, **changes: Any) -> GroupPlan:
        """The same change to each kernel of a phase."""
        kernels = self.schedule.decode if phase == "decode" else self.schedule.prefill
        return self.scheduled(**{phase: tuple(replace(k, **changes) for k in kernels)})
