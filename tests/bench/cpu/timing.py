"""Times folders in stock genai. All are in memory at once, and take turns."""

import time
from collections import defaultdict

import numpy as np

from attnc.runtime.genai_session import GenaiSession

BURST = 4  # timed decode steps in a row, after one that refills the processor's caches
_PREFILLED = 1024  # a prompt is repeated until it makes this many tokens, or five times
_FIRST_TURN, _BATCH, _BATCH_PROMPT = 512, 4, 128


def prompts_and_tokens(folders, ids, lengths, threads, rounds):
    """For each length: each folder's seconds, by phase, and how its logits follow the first's."""
    sessions = _loaded(folders, threads, max(lengths) + rounds * (BURST + 1) + 1)
    _laps(sessions, [ids], 16, rounds=1, prefills=1)  # faults the weights in
    for length in lengths:
        prefills = min(_PREFILLED // length + 1, 5)
        seconds, logits = _laps(sessions, [ids], length, rounds, prefills)
        first = next(iter(logits.values()))
        yield length, seconds, {k: float(np.corrcoef(x, first)[0, 1]) for k, x in logits.items()}


def other_steps(folders, ids, threads, rounds):
    """Each folder's seconds for a batch, and for later turns of a conversation."""
    sessions, seconds = _loaded(folders, threads, 2048), defaultdict(lambda: defaultdict(list))
    for session in sessions.values():
        session.step([ids[:_FIRST_TURN]])
    for tokens, repeats in ((20, 7), (300, 3)):
        for label, session in [*sessions.items()] * repeats:
            _let_threads_sleep()
            turn = ids[_FIRST_TURN:][:tokens]
            seconds[f"A second turn of {tokens} tokens"][label].append(_timed(session, [turn])[0])
            session.rewind(_FIRST_TURN)
    for session in sessions.values():
        session.reset(_BATCH)
    rows = [ids[row:] for row in range(_BATCH)]
    found, _ = _laps(sessions, rows, _BATCH_PROMPT, rounds, prefills=3)
    seconds[f"A batch of {_BATCH}: prompts of {_BATCH_PROMPT} tokens"] = found["prefill"]
    seconds[f"A batch of {_BATCH}: a token each"] = found["decode"]
    return seconds


def _loaded(folders, threads, room):
    room = max(room, 1024)  # the builder's folders need at least their window
    return {
        k: GenaiSession(folder, threads=threads, max_length=room) for k, folder in folders.items()
    }


def _laps(sessions, rows, length, rounds, prefills):
    """Seconds for each prefill, and for a step in each round; and the last step's logits."""
    seconds = {phase: defaultdict(list) for phase in ("prefill", "decode")}
    logits, order = dict.fromkeys(sessions), list(sessions)
    for _ in range(prefills):
        order = order[1:] + order[:1]
        for label in order:
            sessions[label].reset()
            sessions[label].generator()  # allocating the caches is no part of a step
            _let_threads_sleep()
            seconds["prefill"][label].append(_timed(sessions[label], [r[:length] for r in rows])[0])
        for turn in range(-(-rounds // prefills)):
            order, start = order[1:] + order[:1], length + turn * (BURST + 1)
            steps = [[[row[at]] for row in rows] for at in range(start, start + BURST + 1)]
            for label in order:
                _let_threads_sleep()
                taken, found = zip(*(_timed(sessions[label], step) for step in steps), strict=True)
                seconds["decode"][label].append(float(np.median(taken[1:])))
                logits[label] = found[-1]
    return seconds, logits


def _timed(session, rows):
    start = time.perf_counter()
    logits = session.step(rows)[0]
    return time.perf_counter() - start, logits


def _let_threads_sleep():
    """ORT's workers spin after a run, and would take a core from the next model."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.005)
        if time.process_time() - before < 0.001:
            return
