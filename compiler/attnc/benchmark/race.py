"""Times several sessions in turn on the same tokens, so that a slow spell falls on them all."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from attnc.benchmark.folders import Entrant
from attnc.diagnostics import error
from attnc.options import DTYPES
from attnc.runtime.genai_session import GenaiSession
from attnc.runtime.session import Array
from attnc.verification.comparison import Comparison
from attnc.verification.prose import prose
from attnc.verification.scenarios import Subject
from attnc.verification.tolerances import MEAN_DIVERGENCE, measured, quant_of, tolerance

# Timed decode steps that one model runs in a row, after an untimed one refills the CPU's caches.
_BURST = 8


@dataclass
class Laps:
    """Seconds for each prefill and decode step, and from the last run the first row's logits and
    the caches' bytes."""

    prefill: list[float] = field(default_factory=list)
    decode: list[float] = field(default_factory=list)
    logits: list[Array] = field(default_factory=list)
    cache: int | None = None


def decode_steps(timed: int) -> int:
    return timed + -(-timed // _BURST)


def common_subject(entrants: Sequence[Entrant], room: int) -> Subject:
    """What a text must be for every model to take it."""
    subjects = [entrant.subject for entrant in entrants]
    if len(sizes := {subject.vocab for subject in subjects}) > 1:
        raise error(
            f"the models' vocabularies differ: {', '.join(map(str, sorted(sizes)))} tokens",
            hint="race builds of one checkpoint",
        )
    reserved = frozenset().union(*(subject.reserved for subject in subjects))
    usable = (s.bos for s in subjects if s.bos in range(s.vocab) and s.bos not in reserved)
    prefix = max(subject.prefix for subject in subjects)
    return Subject(sizes.pop(), room, reserved=reserved, bos=next(usable, None), prefix=prefix)


def token_rows(folders: Iterable[Path], subject: Subject, batch: int, length: int) -> Array:
    """[batch, length] of prose, or of random ids, without any model's special tokens."""
    pool = np.array(next(filter(None, map(prose, folders)), ()), np.int64)
    if not pool.size:
        pool = np.random.default_rng(0).integers(subject.vocab, size=4096)
    pool = pool[~np.isin(pool, [*subject.reserved]) & (pool < subject.vocab)]
    starts = np.arange(batch)[:, None] * (len(pool) // batch)
    rows = pool.take(starts + np.arange(length), mode="wrap")
    if subject.bos is not None:
        rows[:, 0] = subject.bos
    return np.asarray(rows)


def warm_up(sessions: Mapping[str, GenaiSession], rows: Array, length: int) -> None:
    """A model's first steps fault its weights in and grow its arena."""
    prefixes = (session.contract["prefix"] for session in sessions.values() if session.contract)
    length = max([min(length, 128), *prefixes])
    run_once(sessions, rows[:, : length + 2], length, {name: Laps() for name in sessions})


def run_once(
    sessions: Mapping[str, GenaiSession], rows: Array, length: int, laps: Mapping[str, Laps]
) -> None:
    """Prefill `length` columns of `rows` in each session, then decode the rest."""
    for name, session in sessions.items():
        session.reset()
        session.generator()  # allocating the caches is no part of a step
        laps[name].logits.clear()
        laps[name].prefill.append(_timed(session, rows[:, :length], laps[name]))
    columns = range(length, rows.shape[1])
    for start in range(0, len(columns), _BURST + 1):
        for name, session in sessions.items():
            burst = columns[start : start + _BURST + 1]
            seconds = [_timed(session, rows[:, [column]], laps[name]) for column in burst]
            laps[name].decode += seconds[1:]


def disagreements(
    entrants: Mapping[str, Entrant], laps: Mapping[str, Laps], length: int
) -> Iterator[tuple[str, str, str]]:
    """Each model that lacks the most precise one's logits, by more than its own type allows: its
    name, what is wrong, and the figures."""

    def coarseness(name: str) -> tuple[float, int]:
        contract = entrants[name].contract
        quant = quant_of(contract)
        return 0 if quant == "none" else MEAN_DIVERGENCE[quant], DTYPES.index(contract["dtype"])

    best = min(laps, key=coarseness)
    for name in laps:
        dtype, quant = entrants[name].contract["dtype"], quant_of(entrants[name].contract)
        comparison = Comparison(np.array(laps[name].logits), np.array(laps[best].logits))
        # Two inexact models each have their own error.
        allowed = tolerance(comparison, dtype, quant) * (1 if coarseness(best) == (0, 0) else 2)
        found = measured(comparison, quant)
        if not found <= allowed:
            measure = "largest logit difference" if quant == "none" else "mean KL divergence"
            figures = f"the {measure} is {found:.2g}, and {allowed:.2g} is allowed"
            yield name, f"`{name}` and `{best}` disagree at {length} tokens", figures


def _timed(session: GenaiSession, columns: Array, laps: Laps) -> float:
    step = columns.tolist()
    start = time.perf_counter()
    logits = session.step(step)
    seconds = time.perf_counter() - start
    laps.logits.append(logits[0])
    return seconds
