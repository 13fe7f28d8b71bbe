"""`attnc bench`: race a spec's forms, or any genai model folders."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Unpack

from attnc import manifest
from attnc.benchmark import race
from attnc.benchmark.folders import cache_bytes
from attnc.benchmark.peak import ARRIVALS, peak_memory
from attnc.benchmark.results import Benchmark, Measurement, Timing
from attnc.commands.arguments import (
    Progress,
    is_folder,
    note,
    quiet,
    refuse_overrides,
    require_positive,
)
from attnc.commands.gpu_report import gpu_report
from attnc.diagnostics import AttncError, error
from attnc.options import FORMS, Options, StrPath, check_names, choose, token_count
from attnc.runtime.genai_session import GenaiSession, read_config
from attnc.runtime.libraries import genai, onnxruntime

_EVERY_FORM = ("gqa", "auto", "internal", "external", "maskless")  # the baseline first
_USUAL_LENGTHS = (128, 2048)


def bench(
    *models: StrPath,
    forms: Sequence[str] | None = None,
    lengths: Sequence[int | str] | None = None,
    batch: int = 1,
    threads: int = 1,
    repeats: int = 3,
    tokens: int = 24,
    max_length: int | str | None = None,
    memory: str = "prompt",
    progress: Progress = quiet,
    **options: Unpack[Options],
) -> Benchmark:
    """Time prefill and decode in stock genai, with the same tokens and settings for every model.

    A model is a genai folder, or a spec, which enters once for each of `forms` (by default, each
    that it allows). At each length, every model runs `repeats` prefills, each followed by `tokens`
    timed decode steps. `max_length` sizes the caches, by default to the smallest capacity. `memory`
    says how the step whose peak is measured arrives: `prompt`, `turn`, `image` or `none`.
    Raises `AttncError`, and reports nothing, if the models' logits disagree.
    """
    check_names(options)
    require_positive(batch=batch, threads=threads, repeats=repeats, tokens=tokens)
    arrival = choose("kind of step", memory, ARRIVALS)
    if batch > 1 and arrival in ("turn", "image"):
        raise error(f"onnxruntime-genai can do `--memory {arrival}` only with a batch of 1")
    asked = [token_count("length", length) for length in lengths or ()]
    versions = {"onnxruntime": onnxruntime().__version__, "genai": genai().__version__}
    with tempfile.TemporaryDirectory(prefix="attnc-bench-", ignore_cleanup_errors=True) as scratch:
        folders, notes = _entrants(models, forms, options, Path(scratch), progress)
        room = _room(folders, max_length)
        settings: dict[str, Any] = {"batch": batch, "threads": threads, "max_length": room}
        opening: dict[str, Any] = settings | {"provider": options.get("provider")}
        steps = race.decode_steps(tokens)
        chosen = _lengths(asked, room, steps, max(map(_prefix, folders.values())))
        sessions = {name: GenaiSession(folder, **opening) for name, folder in folders.items()}
        text = race.token_rows(list(sessions.values()), batch, max(chosen) + steps)
        race.warm_up(sessions, text, min(chosen))

        measurements = []
        for length in chosen:
            laps = {name: race.Laps() for name in sessions}
            for repeat in range(repeats):
                progress(note(f"{length} tokens: run {repeat + 1} of {repeats}"))
                race.run_once(_rotated(sessions, repeat), text[:, : length + steps], length, laps)
                race.require_agreement(sessions, laps, length)
            for name, lap in laps.items():
                cache = cache_bytes(sessions[name])
                sessions[name].reset()
                peak = peak_memory(folders[name], text[:, : length + 1], arrival, opening)
                times = Timing.of(lap.prefill), Timing.of(lap.decode)
                measurements.append(Measurement(name, length, *times, peak, cache))
        sessions.clear()
        gpu = gpu_report(folders, options.get("provider"), progress)
    if len(folders) == 1:
        notes.append("With one model, there are no other logits to check it against.")
    settings |= {"repeats": repeats, "tokens": tokens, "memory": arrival, **versions}
    return Benchmark(settings, tuple(measurements), tuple(notes), gpu)


def _entrants(
    models: Sequence[StrPath],
    forms: Sequence[str] | None,
    options: Options,
    scratch: Path,
    progress: Progress,
) -> tuple[dict[str, Path], list[str]]:
    """Each racer's folder by name, and a note for each form that was left out."""
    specs = [model for model in models if not is_folder(model)]
    if not models or len(specs) > 1:
        raise error("a benchmark takes one spec, any number of model folders, or both")
    if not specs:
        refuse_overrides(models[0], options, allowed=["provider"])
        if forms:
            raise error("`--forms` chooses among a spec's forms, and no spec was named")
    folders: dict[str, Path] = {}
    notes: list[str] = []
    for model in models:
        found = {str(model): Path(model)}
        if model in specs:
            found, notes = _forms_of(model, forms, options, scratch, progress)
        for name, folder in found.items():
            # The same folder twice is a fair way to see the noise.
            folders[name if name not in folders else f"{name} ({len(folders) + 1})"] = folder
    return folders, notes


def _forms_of(
    spec: StrPath, forms: Sequence[str] | None, options: Options, scratch: Path, progress: Progress
) -> tuple[dict[str, Path], list[str]]:
    from attnc.commands.adapters import adapted_plan
    from attnc.commands.compile import compile_plan

    named = [*(forms or ()), *filter(None, [options.get("form")])]
    plans, refusals = {}, {}
    for form in dict.fromkeys(choose("form", form, FORMS) for form in named or _EVERY_FORM):
        try:
            plans[form] = adapted_plan(spec, options | Options(form=form))
        except AttncError as refusal:
            if named or form == "auto":
                raise
            refusals[form] = refusal.diagnostics[0].message
    folders: dict[str, Path] = {}
    for form, planned in plans.items():
        progress(note(f"compiling the {form} form"))
        if folders:
            _share_files(next(iter(folders.values())), scratch / form)
        folders[form] = compile_plan(planned, scratch / form, no_weights=False).folder
    return folders, [f"Left out {form}: {reason}." for form, reason in refusals.items()]


def _share_files(compiled: Path, folder: Path) -> None:
    """Compiling replaces files and never edits them, so the forms can share one data file."""
    with suppress(OSError):  # without hard links, each form just writes its own
        shutil.copytree(compiled, folder, copy_function=os.link)


def _room(folders: Mapping[str, Path], asked: int | str | None) -> int:
    if asked is not None:
        return token_count("max_length", asked)
    return min(int(read_config(folder)["model"]["context_length"]) for folder in folders.values())


def _prefix(folder: Path) -> int:
    return manifest.read(folder)["contract"]["prefix"] if (folder / manifest.FILE).exists() else 0


def _lengths(asked: Sequence[int], room: int, steps: int, prefix: int) -> list[int]:
    usual = [length for length in _USUAL_LENGTHS if prefix <= length <= room - steps]
    lengths = sorted({*asked}) or usual or [max(room - steps, prefix, 1)]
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
