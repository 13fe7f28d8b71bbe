"""What a benchmark found, as data and as a table."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from attnc.runtime.profiling.gpu_report import GpuReport
from attnc.tables import table


@dataclass(frozen=True)
class Timing:
    """Seconds: the median of `samples` runs, and the quartiles either side of it."""

    median: float
    low: float
    high: float
    samples: int

    @staticmethod
    def of(seconds: Sequence[float]) -> Timing:
        low, median, high = map(float, np.quantile(seconds, [0.25, 0.5, 0.75]))
        return Timing(median, low, high, len(seconds))


@dataclass(frozen=True)
class Measurement:
    """One model at one length. `decode` is for one step of the whole batch.

    `peak_memory` and `cache` are bytes, or None if not measured.
    """

    model: str
    length: int
    prefill: Timing
    decode: Timing
    peak_memory: int | None
    cache: int | None


@dataclass(frozen=True)
class Benchmark:
    """The result of `attnc.bench`. `str()` gives the table, whose ratios are to the first model."""

    settings: dict[str, Any]
    measurements: tuple[Measurement, ...]
    notes: tuple[str, ...]
    gpu: GpuReport | None = None

    def as_data(self) -> dict[str, Any]:
        """What `--json` prints."""
        measurements = [asdict(measurement) for measurement in self.measurements]
        data = {"settings": self.settings, "measurements": measurements, "notes": [*self.notes]}
        return data | {"gpu": self.gpu and asdict(self.gpu)}

    def __str__(self) -> str:
        rows = [
            [
                "model",
                "tokens",
                "prefill ms",
                "ratio",
                "decode ms",
                "ratio",
                "peak MiB",
                "cache MiB",
            ]
        ]
        for m in self.measurements:
            first = next(other for other in self.measurements if other.length == m.length)
            rows.append(
                [
                    m.model,
                    str(m.length),
                    *_time_and_ratio(m.prefill, first.prefill),
                    *_time_and_ratio(m.decode, first.decode),
                    _mebibytes(m.peak_memory),
                    _mebibytes(m.cache),
                ]
            )
        settings = ", ".join(f"{name} {value}" for name, value in self.settings.items())
        key = "Times are medians, with half the interquartile range as a share of each."
        report = ["", str(self.gpu)] if self.gpu else []
        return "\n".join([table(rows), "", key, settings, *self.notes, *report])


def _time_and_ratio(timing: Timing, baseline: Timing) -> tuple[str, str]:
    spread = (timing.high - timing.low) / 2 / timing.median
    shown = f"{1000 * timing.median:.2f}" + (f" ±{spread:3.0%}" if timing.samples > 1 else "")
    return shown, f"{timing.median / baseline.median:.2f}"


def _mebibytes(count: int | None) -> str:
    return "-" if count is None else f"{count / 2**20:.1f}"
