"""What a run on a GPU showed, as text that can be pasted into an issue."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from attnc.runtime.profiling.profile import KernelUse


@dataclass(frozen=True)
class ModelOnGpu:
    """One folder's prompt of `length` tokens and its decode steps, on the driver.

    `memory` is the bytes by which the GPU's use grew. `problem` is why it did not run.
    """

    model: str
    build: str
    length: int = 0
    prefill_seconds: float | None = None
    decode_seconds: float | None = None
    memory: int | None = None
    kernels: tuple[KernelUse, ...] = ()
    transfers: int = 0
    problem: str | None = None

    def lines(self) -> Iterator[str]:
        yield f"{self.model}: {self.build}"
        if self.prefill_seconds is None or self.decode_seconds is None:
            yield f"  did not run: {self.problem}"
            return
        yield (
            f"  {self.length} tokens in {1000 * self.prefill_seconds:.1f} ms, "
            f"then {1000 * self.decode_seconds:.2f} ms for each token"
        )
        if self.memory is not None:
            yield f"  GPU memory: {self.memory >> 20} MiB"
        yield from (f"  {use}" for use in self.kernels)
        yield f"  copies between host and device in a decode step: {self.transfers}"


@dataclass(frozen=True)
class GpuReport:
    machine: dict[str, str]
    models: tuple[ModelOnGpu, ...]

    def __str__(self) -> str:
        lines = ["GPU report. Please paste all of this output into an issue, good or bad."]
        lines += [f"  {name}: {value}" for name, value in self.machine.items()]
        return "\n".join([*lines, *(line for model in self.models for line in model.lines())])
