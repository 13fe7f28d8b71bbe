"""What a probe or a conformance run found, beside what the table expects."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """One capability or conformance case.

    `expected` says whether the table has it working, and `reason` why not. `observed` is None
    for a capability that cannot be probed, and `detail` then says why.
    """

    name: str
    expected: bool
    observed: Literal["right", "wrong", "error", "slow"] | None
    detail: str = ""
    reason: str = ""

    @property
    def agrees(self) -> bool:
        return self.observed is None or self.expected == (self.observed == "right")


@dataclass(frozen=True)
class ProbeReport:
    """The `installed` ORT against the table's rows for the release `compared_with`."""

    kind: Literal["capabilities", "conformance"]
    installed: str
    compared_with: str
    provider: str
    findings: tuple[Finding, ...]
    notes: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        return all(finding.agrees for finding in self.findings)

    def __str__(self) -> str:
        title = f"ORT {self.installed} on {self.provider}"
        if self.compared_with != self.installed:
            title += f", against the table for {self.compared_with}"
        body = self._capabilities() if self.kind == "capabilities" else self._conformance()
        return "\n".join([title, *body, *(f"note: {note}" for note in self.notes)])

    def _capabilities(self) -> list[str]:
        width = max(len("capability"), *(len(finding.name) for finding in self.findings))
        lines = [f"  {'capability':{width}}  table  found"]
        for f in self.findings:
            found = (f.observed or "not probed") + (f": {f.detail}" if f.detail else "")
            mark = " " if f.agrees else "!"
            lines.append(f"{mark} {f.name:{width}}  {'yes' if f.expected else 'no':5}  {found}")
        probed = sum(f.observed is not None for f in self.findings)
        wrong = ", ".join(f.name for f in self.findings if not f.agrees)
        verdict = f"the table disagrees on {wrong}" if wrong else "all agree with the table"
        return [*lines, f"{probed} probes: {verdict}"]

    def _conformance(self) -> list[str]:
        skipped = [f for f in self.findings if f.agrees and not f.expected]
        new = [f for f in self.findings if not f.agrees and f.expected]
        stale = [f for f in self.findings if not f.agrees and not f.expected]
        passed = len(self.findings) - len(skipped) - len(new) - len(stale)
        return [
            *(f"  expected failure  {f.name}: {f.reason}" for f in skipped),
            *(f"! new failure       {f.name}: {f.detail}" for f in new),
            *(f"! stale skip        {f.name}: passes, though {f.reason}" for f in stale),
            f"{len(self.findings)} cases: {passed} passed, {len(skipped)} failed as expected, "
            f"{len(new)} new failures, {len(stale)} stale skips",
        ]
