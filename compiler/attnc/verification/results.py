"""What `attnc verify` found, as data and as a table."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass
from typing import Any, Literal

from attnc.columns import aligned
from attnc.diagnostics import AttncError
from attnc.runtime.profiling.gpu_report import GpuReport
from attnc.verification.accuracy import Accuracy


@dataclass(frozen=True)
class Outcome:
    """One scenario. `error` is the largest logit error, or for quantised weights the mean KL
    divergence. `agreement` is the share of `positions` with the reference's first choice.

    A scenario that the model refused has an infinite error. One with no runtime compares configs.
    For `prompt ids`, the error is the number of conversations that get other ids.
    """

    scenario: str
    runtime: Literal["genai", "driver", "none"]
    positions: int
    error: float
    tolerance: float
    agreement: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


@dataclass(frozen=True)
class Departure:
    """Where a failed scenario first leaves the reference, and the likely `cause`.

    `part` is a layer's `output`, `key` or `value`, and `position` the first token whose output is
    off. With no `layer`, it is the `embedding` or the `logits`, or `genai` if the driver is right.
    """

    scenario: str
    layer: int | None
    part: str
    position: int | None
    cause: str

    def __str__(self) -> str:
        where = {
            "logits": "no layer departs from the reference, but the logits do",
            "genai": "the driver's logits are right, and only genai's are wrong",
            "embedding": f"the embedding departs from the reference at position {self.position}",
        }.get(self.part)
        where = where or (
            f"layer {self.layer} is the first to depart from the reference: its output "
            f"from position {self.position}"
            + ("" if self.part == "output" else f", and its {self.part} cache")
        )
        return f"In `{self.scenario}`, {where}.\nLikely cause: {self.cause}."


@dataclass(frozen=True)
class Verification:
    """The result of `attnc.verify`. `str()` gives the table.

    `departure` is set if some logits are wrong, and `gpu` if the model ran on one. `accuracy` is
    set for a quantised build, and for any that was given a text.
    """

    reference: Literal["transformers", "numpy"]
    quantised: bool
    outcomes: tuple[Outcome, ...]
    notes: tuple[str, ...]
    departure: Departure | None = None
    gpu: GpuReport | None = None
    accuracy: Accuracy | None = None

    @property
    def passed(self) -> bool:
        return all(outcome.passed for outcome in self.outcomes)

    def as_data(self) -> dict[str, Any]:
        """What `--json` prints. An infinite error is None."""
        outcomes = [
            asdict(o) | {"error": o.error if math.isfinite(o.error) else None, "passed": o.passed}
            for o in self.outcomes
        ]
        plain = {"notes": [*self.notes], "accuracy": self.accuracy and self.accuracy.as_data()}
        return asdict(self) | {"outcomes": outcomes, **plain, "passed": self.passed}

    def __str__(self) -> str:
        measure = ["mean KL", "tolerance", "top-1"] if self.quantised else ["error", "tolerance"]
        rows = [["scenario", "runtime", "positions", *measure, "verdict"]]
        for o in self.outcomes:
            figures = [*_figures(o), f"{o.agreement:.0%}"][: len(measure)]
            verdict = "ok" if o.passed else "FAIL"
            rows.append([o.scenario, o.runtime, str(o.positions), *figures, verdict])
        failed, count = sum(not o.passed for o in self.outcomes), len(self.outcomes)
        total = f"{failed} of {count} scenarios failed." if failed else f"All {count} passed."
        found = map(str, filter(None, [self.accuracy, self.departure]))
        report = ["", str(self.gpu)] if self.gpu else []
        return "\n".join([aligned(rows), "", *self.notes, *found, total, *report])


def refusal_note(scenario: str, refusal: AttncError) -> str:
    problem = refusal.diagnostics[0]
    parts = filter(None, [problem.message, *problem.notes, problem.hint])
    return f"In `{scenario}`, {'; '.join(parts)}"


def _figures(outcome: Outcome) -> tuple[str, str]:
    """The error and the tolerance, with enough digits to show why a row fails."""
    for digits in range(1, 17):
        error, tolerance = f"{outcome.error:.{digits}e}", f"{outcome.tolerance:.{digits}e}"
        if outcome.passed or error != tolerance:
            break
    return error, tolerance
