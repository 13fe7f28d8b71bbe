"""What a runtime other than genai asks of a graph."""

from __future__ import annotations

from dataclasses import dataclass, replace

from attnc.diagnostics import Diagnostic, warning
from attnc.lowering.program import LoweredModel
from attnc.planning.decisions import Decision

_LOOKUP = "gather_quantized"
_LARGEST_BUFFER = 2**31


@dataclass(frozen=True)
class BrowserLayout:
    """A library that runs ORT's build for browsers, and pads a batch on the left."""

    name: str

    def fit(self, lowered: LoweredModel) -> LoweredModel:
        if _LOOKUP in lowered.relies_on:
            why = "the ORT build that it uses in browsers has no GatherBlockQuantized for the CPU"
            lowered = replace(
                lowered,
                storage=replace(lowered.storage, plain_lookups=True),
                relies_on=tuple(name for name in lowered.relies_on if name != _LOOKUP),
                decisions=(*lowered.decisions, Decision("plain_lookups", True, why)),
            )
        if lowered.model.blocks:
            return lowered
        return replace(
            lowered,
            step=replace(lowered.step, left_padding=True),
            decisions=(*lowered.decisions, Decision("left_padding", True, self._pads)),
        )

    def limits(self, lowered: LoweredModel) -> list[str]:
        refused = f"{self._pads}, which this model refuses. Give it one prompt at a time."
        return [] if lowered.step.left_padding else [refused]

    def warnings(self, lowered: LoweredModel) -> list[Diagnostic]:
        large = warning(
            "the data file has 2 GiB or more, which a browser cannot be relied on to load",
            hint="Node reads it from the disk; for a browser, use `--quant` or a smaller model",
        )
        return [large] if lowered.storage.bytes >= _LARGEST_BUFFER else []

    @property
    def _pads(self) -> str:
        return f"{self.name} pads a batch on the left"
