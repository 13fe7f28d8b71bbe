"""What a profiled run shows: the time by operator, copies of the cache, and kernels."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from attnc.backends.registry import BACKENDS
from attnc.manifest import KernelEntry
from attnc.options import Provider
from attnc.runtime.profiling.native_log import Log
from attnc.runtime.profiling.trace import Ran

Step = Sequence[Ran]

_COPYING_SCATTER = "in-place optimization not activated"
_TRANSFERS = ("MemcpyToHost", "MemcpyFromHost")
_ATTENDING = ("Attention", "GroupQueryAttention", "Softmax")
_SHOWN_OPERATORS = 10


@dataclass(frozen=True)
class OperatorTime:
    """The mean for one step of the phase, `prefill` or `decode`."""

    phase: str
    operator: str
    calls: float
    milliseconds: float


@dataclass(frozen=True)
class KernelUse:
    """`ran` is empty if ONNX Runtime's log does not name the kernel."""

    group: str
    phase: str
    predicted: str
    ran: tuple[str, ...]

    def __str__(self) -> str:
        ran = " and ".join(self.ran) or "not in the log"
        mark = " (differs)" if self.ran and self.ran != (self.predicted,) else ""
        return f"{self.group} {self.phase}: predicted {self.predicted}, ran {ran}{mark}"


@dataclass(frozen=True)
class Profile:
    """One prompt of `length` tokens, and `tokens` decode steps.

    `cache` says how a decode step treats the cache. `kernels` and `transfers`, the nodes that
    copy between host and device, are empty on the CPU.
    """

    ort: str
    provider: Provider
    length: int
    tokens: int
    operators: tuple[OperatorTime, ...]
    cache_copied: bool
    cache: str
    kernels: tuple[KernelUse, ...]
    transfers: tuple[str, ...]

    def __str__(self) -> str:
        lines = [f"ORT {self.ort} on {self.provider}"]
        lines += self._table("prefill", f"prefill of {self.length} tokens")
        lines += self._table("decode", f"decode, mean of {self.tokens} steps")
        lines.append(f"cache: {self.cache}")
        lines += map(str, self.kernels)
        if (backend := BACKENDS[self.provider]).separate_device:
            lines.append(f"copies between host and device: {len(self.transfers)}")
            queued = f"{backend.label} kernels are queued"
            lines.append(f"note: {queued}, so these times are mostly those of launches")
        return "\n".join(lines)

    def _table(self, phase: str, title: str) -> Iterator[str]:
        rows = [(o.operator, o.calls, o.milliseconds) for o in self.operators if o.phase == phase]
        total = sum(row[2] for row in rows)
        if len(rest := rows[_SHOWN_OPERATORS:]) > 1:
            others = f"{len(rest)} others", sum(r[1] for r in rest), sum(r[2] for r in rest)
            rows[_SHOWN_OPERATORS:] = [others]
        yield f"{title}: {total:.2f} ms in operators"
        for name, calls, time in rows:
            yield f"  {name:<34}{calls:>6.0f} calls{time:>11.3f} ms{time / (total or 1):>6.0%}"


def operator_times(phase: str, steps: Sequence[Step]) -> Iterator[OperatorTime]:
    calls = Counter(ran.op for step in steps for ran in step)
    times = Counter(dict.fromkeys(calls, 0))
    for step in steps:
        for ran in step:
            times[ran.op] += ran.microseconds
    for op, total in times.most_common():
        yield OperatorTime(phase, op, calls[op] / len(steps), total / 1000 / len(steps))


def cache_use(
    step: Step, log: str, shapes: Collection[tuple[int, ...]], fixed: bool
) -> tuple[bool, str]:
    """Whether a decode step copied the cache in order to write it. `shapes` are the caches'."""
    if _COPYING_SCATTER in log:
        return True, "copied on every step: ORT warns that TensorScatter is not in place"
    # Any other operator can give a tensor of a cache's shape by chance, or without a copy.
    copying = ("Identity", *_TRANSFERS) if fixed else ("Attention", "Concat")
    copies = Counter(
        ran.op
        for ran in step
        if ran.op in copying
        for shape in (ran.outputs[1:3] if ran.op == "Attention" else ran.outputs)
        if shape in shapes
    )
    if copies:
        return True, f"copied on every step: {copies.total()} buffers, by {' and '.join(copies)}"
    rows = {(shape[1], shape[3]) for shape in shapes}
    sliced = [
        shape[2]
        for ran in step
        if ran.op == "Slice" and "/decode" in ran.name
        for shape in ran.outputs
        if len(shape) == 4 and (shape[1], shape[3]) in rows and shape[2] > 1
    ]
    reads = (
        f"; {len(sliced)} reads take a slice of at most {max(sliced)} live rows" if sliced else ""
    )
    return False, f"written in place, not copied{reads}"


def kernel_uses(
    groups: Sequence[KernelEntry],
    phase: Literal["prefill", "decode"],
    steps: Sequence[Step],
    logs: Sequence[Log],
) -> Iterator[KernelUse]:
    layers = sorted(layer for group in groups for layer in group["layers"])
    found = [
        (layers[index], kernel)
        for step, log in zip(steps, logs, strict=True)
        for index, kernel in _kernels_in_order(phase, step, log)
    ]
    for group in groups:
        ran = sorted({kernel for layer, kernel in found if layer in group["layers"]})
        yield KernelUse(group["group"], phase, group[phase], tuple(ran))


def _kernels_in_order(phase: str, step: Step, log: Log) -> Iterator[tuple[int, str]]:
    """Each kernel, after the place of its layer among those that attend."""
    by_node = log.printed_kernels
    # The log names no nodes, but it has one line for each Attention, in the profile's order.
    nodes = [ran.name for ran in step if ran.op == "Attention" and not ran.on_cpu]
    if len(nodes) == len(logged := log.attention_kernels):
        by_node |= zip(nodes, logged, strict=True)
    # Each layer attends in a scope of its own, and only once the layer before has done so.
    attending = (ran.name for ran in step if ran.op in _ATTENDING and "/attend/" in ran.name)
    scopes = list(dict.fromkeys(name.partition("/attend/")[0] for name in attending))
    other_phase = "/decode/" if phase == "prefill" else "/prefill/"  # a graph without If runs both
    for node, kernel in by_node.items():
        if other_phase not in node:
            yield scopes.index(node.partition("/attend/")[0]), kernel


def transfers(step: Step) -> tuple[str, ...]:
    return tuple(ran.name for ran in step if ran.op in _TRANSFERS)
