"""Planning a spec, which needs no weights and no network."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any, Unpack

from attnc.commands.integers import known_integers, with_integers
from attnc.commands.specs import load_spec
from attnc.lowering.pipeline import make_plan
from attnc.lowering.plan import Plan
from attnc.options import Options, StrPath, check_names, token_count
from attnc.reports import summary
from attnc.reports.explanation import explanation
from attnc.reports.footprint import Footprint, footprint


def plan(spec: StrPath, **options: Unpack[Options]) -> Plan:
    check_names(options)
    loaded = load_spec(spec, options)
    return make_plan(with_integers(loaded, options, known_integers(loaded)), options)


class Explanation:
    """A plan and its reasons. `str()` gives the text that `attnc explain` prints."""

    def __init__(self, planned: Plan, step: int | None = None, verbose: bool = False) -> None:
        self._plan, self._verbose = planned, verbose
        self._stepped = footprint(planned, step) if step else None
        self.warnings = planned.warnings

    @property
    def data(self) -> dict[str, Any]:
        """What `attnc explain --json` prints. Later releases may add keys."""
        return summary.as_data(self._plan) | {"memory": asdict(self._memory())}

    def __str__(self) -> str:
        return explanation(self._plan, self._memory(), verbose=self._verbose)

    def _memory(self) -> Footprint:
        return self._stepped or footprint(self._plan, None)


def explain(
    spec: StrPath,
    *,
    step: int | str | None = None,
    verbose: bool = False,
    **options: Unpack[Options],
) -> Explanation:
    """Plan a spec: forms, cache bytes, expected kernels, optimisations, and why.

    For a GPU, `step` adds the peak memory of a step of that many tokens. `verbose` adds every
    optimisation to the text.

    >>> explain("model.kv", ort="1.23").data["groups"][0]["form"]
    'internal'
    """
    length = None if step is None else token_count("step", step)
    return Explanation(plan(spec, **options), length, verbose)
