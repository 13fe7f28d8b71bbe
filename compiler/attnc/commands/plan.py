"""Planning a spec, which needs no weights and no network."""

from __future__ import annotations

from typing import Any, Unpack

from attnc.emission import report
from attnc.frontend.load import load
from attnc.lowering.pipeline import make_plan
from attnc.lowering.plan import Plan
from attnc.options import Options, StrPath, check_names


def plan(spec: StrPath, **options: Unpack[Options]) -> Plan:
    check_names(options)
    return make_plan(load(spec, options), options)


class Explanation:
    """A plan and its reasons. `str()` gives the text that `attnc explain` prints."""

    def __init__(self, planned: Plan) -> None:
        self._plan = planned
        self.warnings = planned.warnings

    @property
    def data(self) -> dict[str, Any]:
        """What `attnc explain --json` prints. Later releases may add keys."""
        return report.as_data(self._plan)

    def __str__(self) -> str:
        return report.explanation(self._plan)


def explain(spec: StrPath, **options: Unpack[Options]) -> Explanation:
    """Plan a spec: forms, cache bytes, expected kernels, optimisations, and why.

    >>> explain("model.kv", ort="1.23").data["groups"][0]["form"]
    'internal'
    """
    return Explanation(plan(spec, **options))
