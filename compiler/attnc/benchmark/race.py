"""Times several sessions in turn on the same tokens, so that a slow spell falls on them all."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from attnc.benchmark.folders import precision
from attnc.diagnostics import error
from attnc.options import DTYPES
from attnc.runtime.genai_session import GenaiSession
from attnc.runtime.session import Array
from attnc.verification.comparison import Comparison
from attnc.verification.prose import prose
from attnc.verification.tolerances import measured, tolerance

# Timed decode steps that one model runs in a row, after an untimed one refills the CPU's caches.
_BURST = 8
_FINEST_FIRST = ("none", "int8", "int4", "int4_small")


@dataclass
class Laps:
    """Seconds for each prefill and decode step, and the first row's logits in the last run."""

    prefill: list[float] = field(default_factory=list)
    decode: list[float] = field(default_factory=list)
    logits: list[Array] = field(default_factory=list)


def decode_steps(timed: int) -> int:
    return timed + -(-timed // _BURST)


def token_rows(sessions: Sequence[GenaiSession], batch: int, length: int) -> Array:
    """[batch, length] of prose, or of random ids, without any model's special tokens."""
    sizes = {session.config["model"]["vocab_size"] for session in sessions}
    if len(sizes) > 1:
        raise error(
            f"the models' vocabularies differ: {', '.join(map(str, sorted(sizes)))} tokens",
            hint="race builds of one checkpoint",
        )
    [vocab] = sizes
    pool = np.array(next(filter(None, map(prose, sessions)), ()), np.int64)
    if not pool.size:
        pool = np.random.default_rng(0).integers(vocab, size=4096)
    reserved = [token for session in sessions for token in session.special_tokens]
    pool = pool[~np.isin(pool, reserved) & (pool < vocab)]
    starts = np.arange(batch)[:, None] * (len(pool) // batch)
    rows = pool.take(starts + np.arange(length), mode="wrap")
    bos = sessions[0].config["model"].get("bos_token_id")
    if isinstance(bos, int) and bos not in reserved and 0 <= bos < vocab:
        rows[:, 0] = bos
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


def require_agreement(
    sessions: Mapping[str, GenaiSession], laps: Mapping[str, Laps], length: int
) -> None:
    """Each model must give the logits of the most precise one, as nearly as its own type allows."""
    kinds = {name: precision(session) for name, session in sessions.items()}
    coarseness = {
        name: (_FINEST_FIRST.index(quant), DTYPES.index(dtype))
        for name, (dtype, quant) in kinds.items()
    }
    best = min(sessions, key=coarseness.__getitem__)
    for name, (dtype, quant) in kinds.items():
        comparison = Comparison(np.array(laps[name].logits), np.array(laps[best].logits))
        # Two inexact models each have their own error.
        allowed = tolerance(comparison, dtype, quant) * (1 if coarseness[best] == (0, 0) else 2)
        found = measured(comparison, quant)
        if not found <= allowed:
            measure = "largest logit difference" if quant == "none" else "mean KL divergence"
            raise error(
                f"`{name}` and `{best}` disagree at {length} tokens, so no times are reported",
                notes=[f"the {measure} is {found:.2g}, and {allowed:.2g} is allowed"],
                hint="race builds of one checkpoint; `attnc verify` shows which is wrong",
            )


def _timed(session: GenaiSession, columns: Array, laps: Laps) -> float:
    step = columns.tolist()
    start = time.perf_counter()
    logits = session.step(step)
    seconds = time.perf_counter() - start
    laps.logits.append(logits[0])
    return seconds
