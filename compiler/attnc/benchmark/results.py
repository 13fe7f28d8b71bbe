"""What a benchmark found, as data and as a table."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from attnc.columns import aligned
from attnc.runtime.profiling.gpu_report import GpuReport
from attnc.verification.accuracy import Accuracy

_NOISE, _CLEAR_GAIN = 0.02, 0.05
_EXACT = 1e-4  # a smaller divergence is no better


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

    `peak_memory`, `cache` and `size` are bytes, or None if not measured. If a text was scored,
    `unbeaten` says that no other model at this length is as good in every way and better in one.
    """

    model: str
    length: int
    prefill: Timing
    decode: Timing
    peak_memory: int | None
    cache: int | None
    size: int | None = None
    accuracy: Accuracy | None = None
    unbeaten: bool | None = None

    def beats(self, other: Measurement) -> bool:
        """Differences within the noise count neither way."""
        ratios = [a / b for a, b in zip(self._costs(), other._costs(), strict=True) if a and b]
        return max(ratios) <= 1 + _NOISE and math.prod(ratios) < 1 - _CLEAR_GAIN

    def _costs(self) -> tuple[float | None, ...]:
        divergence = max(self.accuracy.divergence, _EXACT) if self.accuracy else None
        return self.size, self.peak_memory, self.prefill.median, self.decode.median, divergence


@dataclass(frozen=True)
class Benchmark:
    """The result of `attnc.bench`. `str()` gives the table, whose ratios are to the first model."""

    settings: dict[str, Any]
    measurements: tuple[Measurement, ...]
    notes: tuple[str, ...]
    gpu: GpuReport | None = None

    def as_data(self) -> dict[str, Any]:
        """What `--json` prints."""
        measurements = [
            asdict(m) | {"accuracy": m.accuracy and m.accuracy.as_data()} for m in self.measurements
        ]
        data = {"settings": self.settings, "measurements": measurements, "notes": [*self.notes]}
        return data | {"gpu": self.gpu and asdict(self.gpu)}

    def __str__(self) -> str:
        sizes = ["size MiB", "peak MiB", "cache MiB"]
        rows = [["model", "tokens", *sizes, "prefill ms", "ratio", "decode ms", "ratio"]]
        keys = ["Times are medians, with half the interquartile range as a share of each."]
        if scored := self.measurements[0].accuracy:
            rows[0] += ["KL", "top-1", "perplexity", ""]
            keys += [
                f"Accuracy is against the checkpoint, on {scored.positions:,} tokens of "
                f"{scored.text}, where its perplexity is {scored.reference_perplexity:.2f}.",
                "* Nothing beats this row: no other is as good in size, peak, both times and KL.",
            ]
        for m in self.measurements:
            first = next(other for other in self.measurements if other.length == m.length)
            row = [m.model, str(m.length), *map(_mebibytes, (m.size, m.peak_memory, m.cache))]
            row += _time_and_ratio(m.prefill, first.prefill)
            row += _time_and_ratio(m.decode, first.decode)
            if own := m.accuracy:
                row += [
                    f"{abs(own.divergence):.4f}",
                    f"{own.agreement:.1%}",
                    f"{own.perplexity:.2f}",
                ]
                row.append("*" if m.unbeaten else "")
            rows.append(row)
        settings = ", ".join(f"{name} {value}" for name, value in self.settings.items())
        report = ["", str(self.gpu)] if self.gpu else []
        return "\n".join([aligned(rows), "", *keys, settings, *self.notes, *report])


def _time_and_ratio(timing: Timing, baseline: Timing) -> tuple[str, str]:
    spread = (timing.high - timing.low) / 2 / timing.median
    shown = f"{1000 * timing.median:.2f}" + (f" ±{spread:3.0%}" if timing.samples > 1 else "")
    return shown, f"{timing.median / baseline.median:.2f}"


def _mebibytes(count: int | None) -> str:
    return "-" if count is None else f"{count / 2**20:.1f}"
