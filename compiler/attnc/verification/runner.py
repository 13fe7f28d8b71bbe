"""Runs a model folder through every scenario in the real runtime, and judges the logits."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from attnc.backends.registry import BACKENDS, HOST
from attnc.diagnostics import AttncError, error
from attnc.manifest import Contract
from attnc.runtime.driver import Driver
from attnc.runtime.foreign import Foreign
from attnc.runtime.genai_session import GenaiSession
from attnc.runtime.libraries import installed_release, is_available, reporting
from attnc.runtime.session import Array, Session, chosen_provider
from attnc.verification.accuracy import Accuracy, Text
from attnc.verification.comparison import Comparison, Trace, play
from attnc.verification.image_files import Processor, compare_image_files
from attnc.verification.inspection import known_faults, pad_notes, window_sizes
from attnc.verification.judging import (
    NEAR_TIES,
    References,
    Runtime,
    judged,
    outcome_of,
    spec_checked,
)
from attnc.verification.locating import locate, locate_in_spec
from attnc.verification.prompt_ids import Prompt, compare_prompts
from attnc.verification.prose import prose
from attnc.verification.results import Departure, Outcome, refusal_note
from attnc.verification.scenarios import Described, Scenario, Subject, scenarios, subject_of
from attnc.verification.tolerances import quant_of

LONG_PROMPT = 600  # several query tiles, and far enough for slow rotations to matter
_TOO_SMALL_FOR_THREADS = 32 << 20  # bytes of weights
_QUANTISED_TAIL = 32  # a mean divergence needs more positions than a largest error does


@dataclass(frozen=True)
class Findings:
    """Each scenario's outcome, notes on how it was run, and the provider that it ran on."""

    outcomes: tuple[Outcome, ...]
    notes: list[str]
    departure: Departure | None
    provider: str | None
    accuracy: Accuracy | None = None


@dataclass(frozen=True)
class Settings:
    """Settings of a verification that do not come from the model's manifest.

    `windows`, `reserved` ids and `prompts` are the reference's. `tolerance` replaces the usual
    ones. `foreign` describes another exporter's folder, which only genai can run. The build's
    accuracy is measured on `text`.
    """

    windows: tuple[int, ...] = ()
    reserved: tuple[int, ...] = ()
    long: int = LONG_PROMPT
    tolerance: float | None = None
    prompts: tuple[Prompt, ...] = ()
    image_processor: Processor | None = None
    foreign: Foreign | None = None
    adapter: str | None = None  # the switchable one that is active
    text: Text | None = None


def run_scenarios(
    folder: Path,
    described: Described,
    references: References,
    settings: Settings,
    provider: str | None,
    tell: Callable[[str], None],
) -> Findings:
    contract = described["contract"]
    notes: list[str] = []
    provider = _provider(contract, provider, notes)
    subject = subject_for(described, settings)
    small = sum(file.stat().st_size for file in folder.glob("*.data")) < _TOO_SMALL_FOR_THREADS
    threads = 1 if small else None
    opening: dict[str, Any] = {
        "provider": provider,
        "threads": threads,
        "adapter": settings.adapter,
    }
    played: dict[str, list[Trace]] = {}

    text, scored = settings.text, dict[Runtime, Array | None]()

    def play_all(session: Session, runtime: Runtime, chosen: Sequence[Scenario]) -> None:
        if text and not scored:
            tell(f"running: {text.name}")
            try:
                scored[runtime] = text.played(session)
            except AttncError as refusal:
                scored[runtime] = None
                notes.append(refusal_note("text", refusal))
        for scenario in chosen:
            tell(f"running: {scenario.name}")
            try:
                every = contract["logits"] == "all"
                with reporting("the scenario failed"):
                    played[scenario.name] = play(session, scenario, all_logits=every)
            except AttncError as refusal:
                notes.append(refusal_note(scenario.name, refusal))

    # One runtime at a time holds the weights, and then the reference.
    in_genai: list[Scenario] = []
    unloaded: list[Outcome] = []
    prompted: list[Outcome] = []
    if contract["io"] == "genai" and find_spec("onnxruntime_genai"):
        try:
            session = GenaiSession(folder, **opening)
        except AttncError as refusal:  # the driver can still say whether the graph is right
            notes.append(refusal_note("loading", refusal))
            unloaded.append(Outcome("loading", "genai", 0, math.inf, 0.0, 0.0))
        else:
            if quant_of(contract) != "none":
                subject = replace(subject, corpus=prose(folder))
            in_genai = [scenario for scenario in scenarios(subject) if not scenario.needs_driver]
            session.shorten(_room(in_genai, contract, text))
            play_all(session, "genai", in_genai)
            prompted += compare_prompts(session, settings.prompts, notes)
            prompted += compare_image_files(session, settings.image_processor, notes)
            del session
    elif contract["io"] == "genai":
        notes.append("onnxruntime-genai is not installed, so its config was not tested.")
    sent = {scenario.name for scenario in in_genai}
    every_scenario = in_genai if settings.foreign else scenarios(subject)
    if rest := [scenario for scenario in every_scenario if scenario.name not in sent]:
        room = _room(rest, contract, text)
        try:
            play_all(Driver(folder, max_length=room, **opening), "driver", rest)
        except AttncError as refusal:
            notes.append(refusal_note("the driver", refusal))

    tell("running the reference")
    runtimes: dict[str, Runtime] = {
        scenario.name: "genai" if scenario.name in sent else "driver" for scenario in every_scenario
    }
    outcomes, accuracy = [*judged(runtimes, played, references, contract)], None
    for runtime, got in scored.items():
        assert text
        found = None if got is None else Comparison(got, text.expected(references.checkpoint))
        quant = references.against_checkpoint(contract)
        outcomes.append(outcome_of("text", runtime, found, contract, quant))
        accuracy = text.accuracy(found) if found else None
    if settings.tolerance is not None:
        # With a row for near ties, it is a bound on that divergence and not on the errors.
        bound = {NEAR_TIES, "text"} if any(o.scenario == NEAR_TIES for o in outcomes) else None
        outcomes = [
            o if bound and o.scenario not in bound else replace(o, tolerance=settings.tolerance)
            for o in outcomes
        ]
    wrong = {o.scenario: o for o in outcomes if o.positions and not o.passed}
    of_spec = spec_checked(played, references, contract, tell)
    departure, failed = None, [s for s in every_scenario if s.name in wrong]
    try:
        if of_spec and not of_spec[0].passed:
            assert references.spec
            wrong["spec"], edges = of_spec[0], {*settings.windows, *contract["windows"]}
            both = references.spec, references.checkpoint
            departure = locate_in_spec(of_spec[1], *both, contract, edges)
        elif failed and not settings.foreign:
            tell("looking for the first layer that departs")
            shortest = min(failed, key=_simplest_first)
            departure = locate(
                folder,
                contract,
                shortest,
                wrong[shortest.name],
                references.nearest,
                settings.windows,
                {**opening, "max_length": _room([shortest], contract)},
            )
    except AttncError as refusal:  # the verdict stands without it
        notes.append(refusal_note("the search for the layer", refusal))
    outcomes += of_spec[:1] if of_spec else ()
    inspected = _inspected(described, settings, provider, bool(wrong), notes)
    rows = (*unloaded, *outcomes, *prompted, *inspected)
    return Findings(rows, notes, departure, provider, accuracy)


def _inspected(
    described: Described, settings: Settings, provider: str | None, is_wrong: bool, notes: list[str]
) -> list[Outcome]:
    contract, foreign = described["contract"], settings.foreign
    notes += pad_notes(described["tokens"])
    outcomes: list[Outcome] = []
    if foreign is None or foreign.shows_windows:
        outcomes += window_sizes(contract, settings.windows, is_wrong, notes)
    if foreign:  # attnc's own graphs refuse a release that would get them wrong
        device = chosen_provider(provider, contract["provider"])
        outcomes += known_faults(foreign.uses, contract, device, installed_release(), notes)
    return outcomes


def _simplest_first(scenario: Scenario) -> tuple[int, int]:
    return len(scenario.steps[0].rows), sum(len(step.rows[0]) for step in scenario.steps)


def _provider(contract: Contract, asked: str | None, notes: list[str]) -> str | None:
    built = BACKENDS[contract["provider"]]
    if built is HOST or (asked is None and is_available(built.provider)):
        return asked
    if asked is not None and asked.strip().lower() != HOST.provider:
        return asked
    if contract["dtype"] == "bf16":
        raise error(
            "a bf16 model cannot be verified without a GPU: the CPU provider has no bf16 kernels",
            hint="verify the same spec with `--dtype f16`, or run this on a GPU",
        )
    label = built.label
    notes.append(
        f"This {label} build ran on the CPU provider, so {label}'s kernels are not tested."
    )
    return HOST.provider


def subject_for(described: Described, settings: Settings) -> Subject:
    subject = subject_of(described)
    return replace(
        subject,
        windows=(*subject.windows, *settings.windows),
        reserved=subject.reserved | {*settings.reserved},
        long=settings.long,
        tail=0 if quant_of(described["contract"]) == "none" else _QUANTISED_TAIL,
    )


def _room(chosen: Sequence[Scenario], contract: Contract, text: Text | None = None) -> int:
    """Enough for the longest scenario: the whole capacity can be far more than a laptop has."""
    longest = max(sum(max(map(len, step.rows)) for step in s.steps) for s in chosen)
    longest = max(longest, text.room if text else 0)
    return min(longest + -longest % 64, contract["capacity"])
