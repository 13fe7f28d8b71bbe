"""What a traced step asked of the GPU, and the figures that follow from it."""

import math
import re
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from attnc.backends import kernels

MIB, GIB = 1 << 20, 1 << 30
LAUNCHES = ("kernel", "library", "copy", "fill")
ATTENTION = ("Attention", "GroupQueryAttention", "MultiHeadAttention")

_FUSED = {
    kernels.XQA: re.compile(r"kernel_mha|FusedGqaDecode\d*Partial"),
    kernels.FLASH: re.compile(r"flash_fwd_(splitkv_)?kernel"),
    kernels.EFFICIENT: re.compile(r"attention_kernel_batched"),
}
_SELECTING = ("Gather", "GatherND", "GatherElements", "GatherBlockQuantized", "Slice")
_SHAPE_SIZED = 64  # elements


class Step(NamedTuple):
    """`new` tokens after `past`, in each of `batch` rows.

    `room` is genai's `max_length`, by default just enough. Kernels compute nothing, so a value
    that the graph reads back from the device is 0 unless `reads` gives it: a copy to the host
    returns the NumPy value there that has its size in bytes. Values of one size take turns.
    """

    past: int
    new: int
    batch: int = 1
    room: int | None = None
    reads: tuple = ()


class Event(NamedTuple):
    """`numbers` are a kernel's grid, a product's m, n and k, or the bytes of anything else."""

    kind: str
    name: str
    numbers: tuple[int, ...]

    def __str__(self):
        name = re.sub(r"^void |onnxruntime::|contrib::|cuda::", "", self.name)
        return f"{self.kind} {name[:70]} {list(self.numbers)}"


class Tensor(NamedTuple):
    type: str
    shape: tuple[int, ...]

    @property
    def size(self):
        return math.prod(self.shape)

    @property
    def bytes(self):
        named = re.search(r"\d+", self.type)
        bits = int(named[0]) if named else {"float": 32, "double": 64}.get(self.type, 8)
        return self.size * bits // 8


@dataclass
class Node:
    """One run of a node, as ORT left it after its own fusions. `read` leaves out weights."""

    name: str
    op: str = ""
    on_host: bool = False
    inputs: tuple[Tensor, ...] = ()
    outputs: tuple[Tensor, ...] = ()
    read: int = 0
    attributes: dict = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)

    @property
    def layer(self):
        found = re.search(r"layers\.(\d+)\b", self.name)
        return int(found[1]) if found else None

    @property
    def launches(self):
        return sum(event.kind in LAUNCHES for event in self.events)

    @property
    def fused(self):
        """The name and the launch of its fused attention kernel, if it has one."""
        matches = ((n, e) for e in self.events for n, p in _FUSED.items() if p.search(e.name))
        return next(matches, None)

    @property
    def kernel(self):
        return self.fused[0] if self.fused else kernels.UNFUSED

    @property
    def keys(self):
        """How many keys an attention node is given: a whole buffer, though it may be part full."""
        if self.op == "Attention":
            with_past = len(self.outputs) >= 3
            return (self.outputs if with_past else self.inputs)[1].shape[-2]
        caches = [t for t in (*self.outputs[1:], *self.inputs[1:]) if len(t.shape) == 4]
        return (caches[0] if caches else self.inputs[1]).shape[-2]

    @property
    def pairs(self):
        """The pairs of a query head and a key that an attention node multiplies, at most."""
        shape, given = self.inputs[0].shape, self.attributes
        heads = shape[1] if len(shape) == 4 else given.get("q_num_heads") or given["num_heads"]
        queries, keys = shape[-2], self.keys
        causal, window = given.get("is_causal", 0), math.inf
        if self.op == "GroupQueryAttention":
            causal, keys = given.get("causal", 1), max(keys, queries)
            window = given["local_window_size"] if given.get("local_window_size", 0) > 0 else window
        if not (causal and self.fused):
            return shape[0] * heads * queries * keys
        return shape[0] * heads * sum(min(keys - q, window) for q in range(min(queries, keys)))

    @property
    def moved(self):
        """An estimate of the bytes that it reads and writes on the device, weights aside."""
        if not self.launches:
            return 0
        updates = {"TensorScatter": 1, "ScatterElements": 2}.get(self.op)
        if updates and not any(e.kind == "copy" for e in self.events):  # it writes in place
            return 2 * self.inputs[updates].bytes
        written = sum(tensor.bytes for tensor in self.outputs)
        if self.op in _SELECTING:
            return 2 * written
        freed = {event.name for event in self.events if event.kind == "free"}
        scratch = sum(e.numbers[0] for e in self.events if e.kind == "allocate" and e.name in freed)
        if self.op == "GroupQueryAttention":
            # It appends in place. To evict, it moves the window to scratch and back.
            caches = written - self.outputs[0].bytes
            shifts = any("Compact" in event.name for event in self.events)
            # It reads only a step's own rows of the RoPE tables.
            read = sum(tensor.bytes for tensor in self.inputs if len(tensor.shape) > 2)
            return read + written + (caches if shifts else -caches) + 2 * scratch
        return self.read + written + 2 * scratch


@dataclass
class Trace:
    """One step. `loaded`, `caches` and `peak` are bytes of the device, and add up.

    Under capture, `nodes` and `events` are what was captured, and `replay` is a later step.
    `error` is ORT's message if the step failed. Through genai, `total` is all that the device held.
    """

    step: Step
    loaded: int
    caches: int
    peak: int
    error: str | None = None
    nodes: list[Node] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    replay: list[Event] | None = None
    total: int = 0

    @property
    def launches(self):
        return sum(event.kind in LAUNCHES for event in self.events)

    @property
    def waits(self):
        """How often the host waits for the device, with work still to launch."""
        work = [event for event in self.events if event.kind in (*LAUNCHES, "wait")]
        stalls = [event.kind == "wait" or event.name == "to_host" for event in work]
        return sum(first and not second for first, second in pairwise(stalls))

    @property
    def moved(self):
        return sum(node.moved for node in self.nodes)

    @property
    def attention(self):
        return [node for node in self.nodes if node.op in ATTENTION and node.launches]

    @property
    def on_cpu(self):
        """The nodes that the CPU ran, other than arithmetic on shapes."""
        return [
            node
            for node in self.nodes
            if node.on_host
            and node.op not in ("If", "Loop")
            and any(
                tensor.size > (1 if "float" in tensor.type else _SHAPE_SIZED)
                for tensor in (*node.inputs, *node.outputs)
            )
        ]

    def smallest_grid(self, keys=2000):
        """The fewest thread blocks of a fused attention kernel that is given that many keys."""
        long = (node for node in self.attention if node.fused and node.keys >= keys)
        return min((math.prod(node.fused[1].numbers) for node in long), default=None)

    def arithmetic(self, layer, heads, window):
        """A layer's attention, as a multiple of `window` keys for each query."""
        pairs = sum(node.pairs for node in self.attention if node.layer == layer)
        return pairs / (self.step.batch * heads * self.step.new * window)

    def listing(self, pattern):
        """The launches and waits of the nodes whose names match."""
        for node in self.nodes:
            work = [event for event in node.events if event.kind in (*LAUNCHES, "wait")]
            if work and re.search(pattern, node.name):
                shapes = " ".join(str(list(t.shape)).replace(" ", "") for t in node.inputs[:4])
                yield f"  {node.op} {node.name} {shapes}"
                yield from (f"      {event}" for event in work)

    def __str__(self):
        title = f"{self.step.past}+{self.step.new}"
        if self.error:
            return f"{title}: {self.error}"
        sizes = ("loaded", "total") if self.total else ("loaded", "caches", "peak", "moved")
        parts = [
            f"{self.launches} launches{'' if self.replay is None else ' captured'}",
            f"{self.waits} waits",
            f"{len(self.on_cpu)} nodes on the CPU",
            f"smallest grid {self.smallest_grid()}",
            "MiB " + ", ".join(f"{name} {getattr(self, name) / MIB:.1f}" for name in sizes),
        ]
        return f"{title}: {'; '.join(parts)}"
