"""`attnc bench`: race a spec's builds, or any genai model folders."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Unpack

from attnc.benchmark import race
from attnc.benchmark.folders import Entrant, cache_bytes
from attnc.benchmark.peak import ARRIVALS, peak_memory
from attnc.benchmark.results import Benchmark, Measurement, Timing
from attnc.commands.arguments import Progress, note, quiet, require_positive
from attnc.commands.entrants import gathered, reference_of
from attnc.commands.gpu_report import gpu_report
from attnc.diagnostics import error
from attnc.options import Options, StrPath, check_names, choose, token_count
from attnc.prompts.pipeline import FILE as TOKENIZER
from attnc.runtime.genai_session import GenaiSession
from attnc.runtime.libraries import genai, onnxruntime
from attnc.runtime.session import Array
from attnc.scratch import scratch_folder
from attnc.textfiles import read_text
from attnc.verification.accuracy import Accuracy, Text, read_passages
from attnc.verification.comparison import Comparison
from attnc.verification.prose import PROSE

_USUAL_LENGTHS, _SCORED_LENGTHS = (128, 2048), (512,)
_SMALL_ENOUGH_TOGETHER = 2 << 30  # bytes of all the models


def bench(
    *models: StrPath,
    forms: Sequence[str] | None = None,
    quants: Sequence[str] | None = None,
    text: StrPath | None = None,
    positions: int | None = None,
    lengths: Sequence[int | str] | None = None,
    batch: int = 1,
    threads: int = 1,
    repeats: int = 3,
    tokens: int = 24,
    max_length: int | str | None = None,
    memory: str = "prompt",
    together: bool | None = None,
    progress: Progress = quiet,
    **options: Unpack[Options],
) -> Benchmark:
    """Time prefill and decode in stock genai, with the same tokens and settings for every model.

    A model is a genai folder, or a spec, which enters once for each of `quants` and of `forms`. At
    each length, every model runs `repeats` prefills, each followed by `tokens` timed decode steps.
    `max_length` sizes the caches, by default to the smallest capacity. `memory` says how the step
    whose peak is measured arrives: `prompt`, `turn`, `image` or `none`. Models that are loaded
    `together` take turns at each step, and by default only small ones are.

    With a `text` file, `positions` or several `quants`, every model is also scored against the
    checkpoint. Otherwise a spec enters by default in each form that it allows, and `AttncError` is
    raised if the models' logits disagree.
    """
    check_names(options)
    require_positive(batch=batch, threads=threads, repeats=repeats, tokens=tokens)
    require_positive(positions=positions)
    arrival = choose("kind of step", memory, ARRIVALS)
    if batch > 1 and arrival in ("turn", "image"):
        raise error(f"onnxruntime-genai can do `--memory {arrival}` only with a batch of 1")
    asked = [token_count("length", length) for length in lengths or ()]
    forms = [*dict.fromkeys([*(forms or ()), *filter(None, [options.get("form")])])]
    quants = [*dict.fromkeys([*(quants or ()), *filter(None, [options.get("quant")])])]
    scored = text is not None or positions is not None or len(quants) > 1
    read_text(file := PROSE if text is None else text)  # a mistyped name is told at once
    versions = {"onnxruntime": onnxruntime().__version__, "genai": genai().__version__}
    with scratch_folder() as scratch:
        found = gathered(models, forms, quants, scored, options, scratch, progress)
        entrants, notes = found.entrants, found.notes
        folders = {name: entrant.folder for name, entrant in entrants.items()}
        room = min(entrant.contract["capacity"] for entrant in entrants.values())
        room = room if max_length is None else token_count("max_length", max_length)
        settings: dict[str, Any] = {"batch": batch, "threads": threads, "max_length": room}
        opening: dict[str, Any] = settings | {"provider": options.get("provider")}
        subject, steps = race.common_subject([*entrants.values()], room), race.decode_steps(tokens)
        usual = _SCORED_LENGTHS if scored else _USUAL_LENGTHS
        chosen = _lengths(asked, usual, room, steps, subject.prefix)
        rows = race.token_rows(folders.values(), subject, batch, max(chosen) + steps)
        heats = _Heats(rows, chosen, steps, repeats, opening, progress)
        if scored:
            tokenizer = max(folders.values(), key=lambda folder: (folder / TOKENIZER).is_file())
            passages = read_passages(file, tokenizer, subject, positions)
            reference = reference_of(found, options, scratch)
            progress(note(f"running the checkpoint on {passages.name}"))
            heats.wanted = passages, passages.expected(reference)
            del reference
            if (width := heats.wanted[1].shape[1]) != subject.vocab:
                raise error(f"the models have {subject.vocab} tokens, and the checkpoint {width}")
        if together is None:
            together = sum(entrant.size for entrant in entrants.values()) <= _SMALL_ENOUGH_TOGETHER
        for loaded in [entrants] if together else ({name: entrants[name]} for name in entrants):
            heats.run(loaded)

        measurements: list[Measurement] = []
        for length in chosen:
            wrong = _disagreeing(entrants, heats.laps[length], length, notes if scored else None)
            own = []
            for name, laps in heats.laps[length].items():
                progress(note(f"{name}, {length} tokens: peak memory"))
                peak = peak_memory(folders[name], rows[:, : length + 1], arrival, opening)
                times = Timing.of(laps.prefill), Timing.of(laps.decode)
                size, accuracy = entrants[name].size, heats.accuracies.get(name)
                own.append(Measurement(name, length, *times, peak, laps.cache, size, accuracy))
            measurements += _marked(own, wrong) if scored else own
        gpu = gpu_report(folders, options.get("provider"), progress)
    if len(folders) == 1 and not scored:
        notes.append("With one model, there are no other logits to check it against.")
    if len(folders) > 1 and not together:
        notes.append("The models were loaded in turn. On a noisy machine, `--together` is fairer.")
    settings |= {"repeats": repeats, "tokens": tokens, "memory": arrival, **versions}
    return Benchmark(settings, tuple(measurements), tuple(notes), gpu)


@dataclass
class _Heats:
    """What each set of models that is loaded at once has to run, and what they have given."""

    rows: Array
    lengths: Sequence[int]
    steps: int
    repeats: int
    opening: Mapping[str, Any]
    progress: Progress
    wanted: tuple[Text, Array] | None = None
    laps: dict[int, dict[str, race.Laps]] = field(default_factory=dict)
    accuracies: dict[str, Accuracy] = field(default_factory=dict)

    def run(self, entrants: Mapping[str, Entrant]) -> None:
        names = ", ".join(entrants)
        self.progress(note(f"loading {names}"))
        sessions = {name: GenaiSession(e.folder, **self.opening) for name, e in entrants.items()}
        race.warm_up(sessions, self.rows, min(self.lengths))
        for length in self.lengths:
            laps = self.laps.setdefault(length, {})
            laps |= {name: race.Laps() for name in sessions}
            for repeat in range(self.repeats):
                self.progress(note(f"{names}, {length} tokens: run {repeat + 1} of {self.repeats}"))
                rows = self.rows[:, : length + self.steps]
                race.run_once(_rotated(sessions, repeat), rows, length, laps)
            for name, session in sessions.items():
                laps[name].cache = cache_bytes(session)
                session.reset()
        if self.wanted:
            text, want = self.wanted
            for name, session in sessions.items():
                self.progress(note(f"{name}: scoring {text.name}"))
                session.shorten(text.room)
                self.accuracies[name] = text.accuracy(Comparison(text.played(session), want))


def _disagreeing(
    entrants: Mapping[str, Entrant],
    laps: Mapping[str, race.Laps],
    length: int,
    notes: list[str] | None,
) -> set[str]:
    """A table that shows accuracy can show a wrong model too, so with `notes` that is no error."""
    wrong = set()
    for name, message, figures in race.disagreements(entrants, laps, length):
        if notes is None:
            hint = "race builds of one checkpoint; `attnc verify` shows which is wrong"
            raise error(f"{message}, so no times are reported", notes=[figures], hint=hint)
        notes.append(f"{message}: {figures}.")
        wrong.add(name)
    return wrong


def _marked(rows: Sequence[Measurement], wrong: Collection[str]) -> Iterator[Measurement]:
    rivals = [row for row in rows if row.model not in wrong]
    for row in rows:
        beaten = row.model in wrong or any(rival.beats(row) for rival in rivals)
        yield replace(row, unbeaten=not beaten)


def _lengths(
    asked: Sequence[int], usual: Sequence[int], room: int, steps: int, prefix: int
) -> list[int]:
    fitting = [length for length in usual if prefix <= length <= room - steps]
    lengths = sorted({*asked}) or fitting or [max(room - steps, prefix, 1)]
    if lengths[0] < prefix:
        raise error(
            f"a prompt of {lengths[0]} tokens ends inside the mask's prefix of {prefix}",
            hint=f"give `--lengths` of {prefix} or more",
        )
    if lengths[-1] + steps > room:
        raise error(
            f"{lengths[-1]} tokens and {steps} decode steps do not fit in a max_length of {room}",
            hint="lower `--lengths` or `--tokens`, or raise `--max-length` or the capacity",
        )
    return lengths


def _rotated(sessions: Mapping[str, GenaiSession], by: int) -> dict[str, GenaiSession]:
    names = list(sessions)
    return {name: sessions[name] for name in names[by % len(names) :] + names[: by % len(names)]}
