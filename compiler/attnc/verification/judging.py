"""Sets what a model gave beside the references, each by the measure that suits the build."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from attnc.diagnostics import error
from attnc.manifest import Contract
from attnc.options import Quant
from attnc.runtime.media import marker_tokens
from attnc.verification.comparison import Comparison, Trace, compare
from attnc.verification.locating import Transparent
from attnc.verification.numpy_model import NumpyModel
from attnc.verification.results import Outcome
from attnc.verification.ties import Slack
from attnc.verification.tolerances import (
    LONG_STEP,
    NOISE,
    SHARE_IN_LONG_STEPS,
    SHARE_WITH_EXPERTS,
    measured,
    quant_of,
    swaps_experts,
    tolerance,
)

NEAR_TIES = "near ties"
Runtime = Literal["genai", "driver", "none"]
Played = dict[str, list[Trace]]


@dataclass(frozen=True)
class References:
    """`checkpoint` is transformers or NumPy. `spec` is NumPy, if the folder's spec is known.

    `rounded` is the spec with the folder's own 4-bit matrices, if it has any that can be read.
    There is no need of it if they are `kept`: a quantised checkpoint's own.
    """

    checkpoint: Transparent
    spec: NumpyModel | None = None
    rounded: NumpyModel | None = None
    kept: bool = False

    @property
    def nearest(self) -> Transparent:
        return self.rounded or self.checkpoint

    def measure(self, contract: Contract) -> Quant:
        """Whose bound the scenarios have. Beside `rounded`, only 8-bit errors are left."""
        if self.spec and swaps_experts(contract):
            return "none"
        return "int8" if self.rounded else self.against_checkpoint(contract)

    def against_checkpoint(self, contract: Contract) -> Quant:
        return "int8" if self.kept else quant_of(contract)


def outcome_of(
    name: str, runtime: Runtime, found: Comparison | None, contract: Contract, quant: Quant
) -> Outcome:
    if found is None:
        return Outcome(name, runtime, 0, math.inf, 0.0, 0.0)
    if found.got.shape != found.want.shape:
        raise error(
            f"the model gives {found.got.shape[1]} logits for a token, "
            f"and the reference {found.want.shape[1]}",
            hint="check that the folder was compiled from this checkpoint",
        )
    allowed = tolerance(found, contract["dtype"], quant)
    return Outcome(name, runtime, len(found.got), measured(found, quant), allowed, found.agreement)


def judged(
    runtimes: Mapping[str, Runtime], played: Played, references: References, contract: Contract
) -> Iterator[Outcome]:
    found, quant = compare(played, references.nearest), references.measure(contract)

    def each(quant: Quant) -> list[Outcome]:
        return [outcome_of(n, runtimes[n], found.get(n), contract, quant) for n in runtimes]

    if references.rounded and references.spec and found:
        cost = _cost_of_rounding(played, found, references.spec)
        for o in each(quant):
            is_long = any(len(trace.ids) >= LONG_STEP for trace in played.get(o.scenario, ()))
            share = SHARE_WITH_EXPERTS if contract.get("experts") else SHARE_IN_LONG_STEPS * is_long
            yield replace(o, tolerance=max(o.tolerance, share * cost))
        return
    if not (references.spec and swaps_experts(contract) and found):
        yield from each(quant)
        return
    slack = compare(played, Slack(references.spec, NOISE[contract["dtype"]]))
    for outcome in each(quant):
        if outcome.positions:
            own, errors = slack[outcome.scenario].want[:, 0], found[outcome.scenario].errors
            clear = np.isfinite(own)
            largest = float((errors[clear] - own[clear]).max(initial=0))
            outcome = replace(outcome, positions=int(clear.sum()), error=largest)
        yield outcome
    worst = max((o for o in each(quant_of(contract)) if o.positions), key=lambda o: o.error)
    yield replace(worst, scenario=NEAR_TIES)


def _cost_of_rounding(played: Played, found: Mapping[str, Comparison], spec: NumpyModel) -> float:
    """The rounded reference's divergence from the spec's, so that no mistake can add to it.

    The scenarios that are cuts of the longest text need only one run.
    """
    ids = max((trace.ids for traces in played.values() for trace in traces), key=len)
    cuts = {
        name: traces
        for name, traces in played.items()
        if all(trace.ids == ids[: len(trace.ids)] and not trace.media for trace in traces)
    }
    exact = compare(cuts or played, replace(spec, f32_products=True))
    return float(np.mean([Comparison(found[n].want, exact[n].want).divergence for n in exact]))


def spec_checked(
    played: Played, references: References, contract: Contract, tell: Callable[[str], None]
) -> tuple[Outcome, Trace] | None:
    """A mean divergence can hide a mistake in the spec, so the spec itself is held to f32's bound.

    That needs the longest text, and those with media or blocks. The worst of them is given too.
    """
    spec, traces = references.spec, [trace for each in played.values() for trace in each]
    if not (spec and traces) or spec is references.checkpoint or quant_of(contract) == "none":
        return None
    tell("comparing the spec with the reference")
    markers = marker_tokens(contract)
    special = [trace for trace in traces if markers.intersection(trace.ids)]
    texts = (trace for trace in traces if markers.isdisjoint(trace.ids))
    rows = []
    for trace in (*sorted(texts, key=lambda trace: len(trace.ids))[-1:], *special):
        asked = trace.ids, trace.media, sorted(trace.logits)
        found = Comparison(spec(*asked), references.checkpoint(*asked))
        exact: Contract = {**contract, "dtype": "f32"}
        rows.append((outcome_of("spec", "none", found, exact, "none"), trace))
    worst, trace = max(rows, key=lambda row: row[0].error / row[0].tolerance)
    return replace(worst, positions=sum(outcome.positions for outcome, _ in rows)), trace
