"""Plays scenarios on a session, and sets its logits beside a reference's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from attnc.runtime.session import Array, MediaInputs, Session
from attnc.verification.scenarios import Scenario

_MOST_ROWS_OF_A_STEP = 64  # of a model with `--logits all`


class Reference(Protocol):
    def __call__(self, ids: Sequence[int], media: MediaInputs | None, at: Sequence[int]) -> Array:
        """The logits at the positions `at` of one unpadded sequence, computed with no cache."""


@dataclass
class Trace:
    """One row's tokens and media, and the logits that the session gave at some positions."""

    ids: tuple[int, ...] = ()
    media: MediaInputs | None = None
    logits: dict[int, Array] = field(default_factory=dict)


@dataclass(frozen=True)
class Comparison:
    """[positions, vocab] logits from the session and from the reference."""

    got: Array
    want: Array

    @property
    def errors(self) -> Array:
        """The largest difference in any logit, at each position. A NaN counts as infinite."""
        largest = np.array([np.abs(got - want).max() for got, want in self._rows()])
        return np.where(np.isnan(largest), np.inf, largest)

    @property
    def error(self) -> float:
        return float(self.errors.max())

    @property
    def divergence(self) -> float:
        """The mean Kullback-Leibler divergence from the reference, in nats."""
        rows = (map(log_softmax, pair) for pair in self._rows())
        mean = float(np.mean([np.exp(want) @ (want - got) for got, want in rows]))
        return np.inf if np.isnan(mean) else mean

    @property
    def agreement(self) -> float:
        """The share of positions where both rank the same token first."""
        return float((self.got.argmax(axis=-1) == self.want.argmax(axis=-1)).mean())

    def _rows(self) -> Iterator[tuple[Array, Array]]:
        """One at a time, since a text's logits can take a gigabyte."""
        return zip(self.got, self.want, strict=True)


def play(session: Session, scenario: Scenario, *, all_logits: bool = False) -> list[Trace]:
    """`all_logits` also records positions inside each step, for a model that gives them."""
    session.reset(len(scenario.steps[0].rows))
    finished: list[Trace] = []
    traces = [Trace() for _ in session.lengths]
    for step in scenario.steps:
        if step.rewind is not None:
            session.rewind(step.rewind)
            finished += traces
            traces = [Trace(trace.ids[: step.rewind]) for trace in traces]
        last = session.step(step.rows, step.media)
        every = session.output("logits") if all_logits else None
        for index, (trace, row) in enumerate(zip(traces, step.rows, strict=True)):
            if every is not None:
                stride = -(-len(row) // _MOST_ROWS_OF_A_STEP)
                for column in range(0, len(row), stride):
                    trace.logits[len(trace.ids) + column] = every[index, column].copy()
            trace.ids += row
            trace.media = step.media or trace.media
            trace.logits[len(trace.ids) - 1] = last[index]
    return [trace for trace in finished + traces if trace.logits]


def compare(played: dict[str, list[Trace]], reference: Reference) -> dict[str, Comparison]:
    """A trace that is the start of a longer one shares that one's run of the reference."""
    longest_first = sorted((t for ts in played.values() for t in ts), key=lambda t: -len(t.ids))
    runs: list[list[Trace]] = []
    for trace in longest_first:
        for run in runs:
            if not (trace.media or run[0].media) and run[0].ids[: len(trace.ids)] == trace.ids:
                run.append(trace)
                break
        else:
            runs.append([trace])

    wanted: dict[int, dict[int, Array]] = {}
    for run in runs:
        positions = sorted({position for trace in run for position in trace.logits})
        rows = dict(zip(positions, reference(run[0].ids, run[0].media, positions), strict=True))
        wanted |= {id(trace): rows for trace in run}
    return {
        name: Comparison(
            np.array([row for trace in traces for row in trace.logits.values()]),
            np.array([wanted[id(trace)][at] for trace in traces for at in trace.logits]),
        )
        for name, traces in played.items()
    }


def log_softmax(logits: Array) -> Array:
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))
