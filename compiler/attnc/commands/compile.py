"""`attnc compile`: write a model folder."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Unpack

from attnc import manifest
from attnc.checkpoints.adapters import open_weights
from attnc.checkpoints.agreement import disagreements
from attnc.checkpoints.checksum import remembered_checksum
from attnc.checkpoints.datafile import write_data
from attnc.checkpoints.fingerprint import fingerprint
from attnc.checkpoints.fitting import fitted
from attnc.checkpoints.locate import local_folder, locate
from attnc.checkpoints.overlay import small_files
from attnc.checkpoints.tensors import Tensors, possible_notes
from attnc.checkpoints.tokenizer import Tokenizer, read_tokenizer
from attnc.checkpoints.whereabouts import configs_digest, remember
from attnc.commands.adapters import (
    adapted_plan,
    adapter_files,
    adapter_keys,
    adapter_notes,
    adapters_in,
)
from attnc.commands.plan import Explanation
from attnc.diagnostics import Diagnostic, error
from attnc.frontend.load import load
from attnc.lowering.plan import Plan
from attnc.options import Options, StrPath, check_names, choose
from attnc.output import contents, losses, transformers_js
from attnc.output.folder import Data, Folder, claim
from attnc.output.privacy import last_name
from attnc.output.publishing import SPEC_FOLDER
from attnc.output.receipt import Outcome, Receipt
from attnc.reports import summary
from attnc.reports.advice import advice
from attnc.reports.requantisation import requantisation
from attnc.resources import SPECS

_LAYOUTS = (manifest.USUAL_LAYOUT["name"], transformers_js.NAME)


@dataclass(frozen=True)
class Compiled:
    """A model folder. `str()` gives what `attnc compile` prints.

    `written` names the files that this call wrote, and is empty if the folder was up to date.
    `notes` tell what was left out. `warnings` include the plan's.
    """

    folder: Path
    written: tuple[str, ...]
    notes: tuple[str, ...]
    warnings: tuple[Diagnostic, ...]
    _plan: Plan = field(repr=False)
    _data_file: str | None = field(repr=False)
    _advice: tuple[str, ...] = field(repr=False)

    @property
    def explanation(self) -> Explanation:
        """The plan that the folder follows."""
        return Explanation(self._plan)

    def __str__(self) -> str:
        outcome = f"Wrote {self.folder}" if self.written else f"{self.folder} is up to date"
        if self.written and self._data_file and self._data_file not in self.written:
            outcome += f", keeping {self._data_file}"
        return "\n".join([summary.summary(self._plan), *self.notes, *self._advice, outcome])


def compile(
    spec: StrPath,
    out: StrPath | None = None,
    *,
    no_weights: bool = False,
    layout: str | None = None,
    **options: Unpack[Options],
) -> Compiled:
    """Compile a spec into the folder `out`, by default `out/<spec name>`.

    The folder changes in one step, and only in files that attnc wrote. Its data file is kept if
    the weights are the same. With `no_weights`, no data file is written, nothing is downloaded,
    and a folder that holds a finished model is refused.
    `layout` is `genai`, the default, or `transformers.js`.
    Raises `AttncError` if the spec, the checkpoint or the folder is refused.
    """
    folder = _folder(spec, out)
    return compile_plan(
        _plan(spec, layout, options, no_weights), folder, no_weights, layout, options
    )


def compile_all(
    spec: StrPath,
    out: StrPath | None = None,
    *,
    no_weights: bool = False,
    layout: str | None = None,
    **options: Unpack[Options],
) -> dict[str, Compiled]:
    """Compile each of a spec's targets into the sub-folder of `out` that has its name.

    Every target is planned before any is written.
    """
    if options.get("target") is not None:
        raise TypeError("compile_all() takes no `target`")
    folder, first = _folder(spec, out), _plan(spec, layout, options, no_weights)
    calls = {n: options | Options(target=n) for n in first.spec.target_names}
    calls = calls or {first.target.name: options}
    plans = {
        n: first if n == first.target.name else _plan(spec, layout, calls[n], no_weights)
        for n in calls
    }
    return {n: compile_plan(plans[n], folder / n, no_weights, layout, calls[n]) for n in calls}


def compile_to_run(spec: StrPath, options: Options) -> Compiled:
    """Into the usual folder, or beside it if that holds a build of another kind."""
    plan, folder = _plan(spec, None, options, False), _folder(spec, None)
    if (folder / manifest.FILE).exists() and not losses.same_kind(manifest.read(folder), plan):
        folder = folder.with_name(f"{folder.name}-run")
    return compile_plan(plan, folder, False, None, options)


def _folder(spec: StrPath, out: StrPath | None) -> Path:
    if out is not None and not os.fspath(out).strip():  # a shell variable that was never set
        raise error("the output folder's name is empty", hint="for the current one, write `-o .`")
    return Path("out", Path(spec).stem) if out is None else Path(out)


def _is_for_javascript(layout: str | None) -> bool:
    return layout is not None and choose("layout", layout, _LAYOUTS) == transformers_js.NAME


def _plan(spec: StrPath, layout: str | None, options: Options, no_weights: bool) -> Plan:
    if not _is_for_javascript(layout):
        return adapted_plan(spec, options, download=not no_weights)
    check_names(options)
    fitting = transformers_js.overrides(load(spec, options), options)
    return adapted_plan(spec, fitting, transformers_js.LAYOUT, download=not no_weights)


def compile_plan(
    plan: Plan,
    out: Path,
    no_weights: bool,
    layout: str | None = None,
    options: Options | None = None,
) -> Compiled:
    """With the `options` that the user gave, the folder is also made ready to upload."""
    places = transformers_js.layout(plan) if _is_for_javascript(layout) else manifest.USUAL_LAYOUT
    try:
        model, checkpoint = plan.model, _checkpoint_folder(plan, no_weights)
        with ExitStack() as stack:
            small = checkpoint and stack.enter_context(
                small_files(checkpoint, adapters_in(model).merged, model)
            )
            receipt = None
            if checkpoint and small and not no_weights:
                plan = fitted(plan, checkpoint)
                tensors = open_weights(checkpoint, model)
                data, weights = _weights(plan, tensors, checkpoint, places["data"])
                requantised, costs = requantisation(plan, tensors)
                plan = replace(plan, warnings=(*plan.warnings, *costs))
                notes = (*tensors.notes, *requantised, *adapter_notes(model))
                keys = adapter_keys(model)
                if options is not None:
                    receipt = Receipt(out, plan, small, options, places, weights, keys)
            else:
                data, weights, notes = None, None, _notes_without_weights(plan, checkpoint, places)
                keys = manifest.AdapterKeys()
            written: tuple[str, ...] = ()
            losing: list[Diagnostic] = []
            if not (outcome := receipt and receipt.outcome()):
                tokenizer = read_tokenizer(small, model)
                stop = (*tokenizer.tokens["stop"],)
                plan = replace(plan, stop_tokens=stop, padding_tokens=tokenizer.padding)
                doubts = _doubts(plan, checkpoint, options) if checkpoint else []
                adapters = adapter_files(plan, checkpoint) if checkpoint and data else {}
                folder = stack.enter_context(claim(out, _inputs(plan, out)))
                losses.refuse_loss(folder, plan, with_data=bool(data), finished=options is not None)
                _require_own_tokenizer(folder, tokenizer)
                sources = contents.Sources(
                    plan, places, tokenizer, small, weights, data, options, adapters, keys
                )
                written, kept, saved = contents.write(folder, sources)
                losing = [*losses.replacement_notes(folder, plan, saved)]
                outcome = Outcome(kept, [*tokenizer.warnings, *doubts])
                if receipt:
                    receipt.issue(outcome)
    except OSError as problem:
        where = f": {problem.filename}" if problem.filename else ""
        hint = "check the free space and the permissions, or choose another folder with `-o`"
        if isinstance(problem, PermissionError):  # Windows holds a loaded model's files
            hint = f"close any program that has the model loaded, {hint}"
        message = f"cannot compile into {out}: {problem.strerror or problem}{where}"
        raise error(message, hint=hint) from None
    if outcome.kept:
        notes = (*notes, f"Kept your own {', '.join(outcome.kept)}.")
    warnings = (*plan.warnings, *outcome.warnings, *losing)
    advised = tuple(advice(plan, options)) if data and options is not None else ()
    return Compiled(out, written, notes, warnings, plan, data.name if data else None, advised)


def _doubts(plan: Plan, checkpoint: Path, options: Options | None) -> list[Diagnostic]:
    compare = partial(disagreements, checkpoint, plan.model.stated or plan.model, plan.capacity)
    doubts = compare(strict=False)
    return compare(strict=True) if doubts and options and _is_borrowed(plan, options) else doubts


def _is_borrowed(plan: Plan, options: Options) -> bool:
    """Whether `--weights` gave the spec a checkpoint that it was not written for."""
    if options.get("weights") is None or not (given := plan.model.checkpoint):
        return False
    own = load(plan.spec.path, options | Options(weights=None)).model.checkpoint
    ready = plan.spec.path.resolve().is_relative_to(SPECS)
    return ready or (own is not None and last_name(own.location) != last_name(given.location))


def _require_own_tokenizer(folder: Folder, tokenizer: Tokenizer) -> None:
    for name, content in tokenizer.originals.items():
        if content != tokenizer.files[name] and folder.lends(name, content):
            raise error(
                f"{folder.path / name} is the checkpoint's own, and the model needs it rewritten",
                hint="choose another folder with `-o`",
            )


def _inputs(plan: Plan, out: Path) -> list[Path]:
    """What this compile reads. A folder's copy of its spec brings all that lies beside it."""
    inputs, copies = [plan.spec.path, plan.scales_file], out / SPEC_FOLDER
    if plan.spec.path.resolve().is_relative_to(copies.resolve()):
        inputs += copies.rglob("*")
    return inputs


def _checkpoint_folder(plan: Plan, no_weights: bool) -> Path | None:
    checkpoint = plan.model.checkpoint
    if no_weights:
        return local_folder(checkpoint) if checkpoint else None
    if checkpoint is None:
        raise error(
            "the model names no checkpoint",
            plan.model.span,
            "set `weights` in the model block, or pass `--weights DIR|ID` or `--no-weights`",
        )
    return locate(checkpoint)


def _weights(
    plan: Plan, tensors: Tensors, folder: Path, name: str
) -> tuple[Data, manifest.Weights]:
    checkpoint, storage = plan.model.checkpoint, plan.storage
    assert checkpoint
    local = local_folder(checkpoint) is not None
    source = manifest.Weights(
        location=last_name(checkpoint.location) if local else checkpoint.location,
        revision=None if local else folder.name,
        fingerprint=fingerprint(tensors, storage),
    )
    source["checksum"] = remembered_checksum(tensors, plan.model, source["fingerprint"])
    if local:
        source["configs"] = configs_digest(folder)
        remember(source["fingerprint"], source["configs"], folder)

    def write(path: Path) -> str:
        with _progress(storage.bytes) as advance:
            return write_data(path, tensors, storage, advance)

    return Data(name, source["fingerprint"], storage.bytes, write), source


def _notes_without_weights(
    plan: Plan, checkpoint: Path | None, places: manifest.Layout
) -> tuple[str, ...]:
    notes = [
        *possible_notes(plan.model),
        f"The folder has no {places['data']}, so the model cannot run.",
    ]
    if not checkpoint:
        notes.append("It has no tokenizer files, and only the spec's own stop tokens.")
    return tuple(notes)


@contextmanager
def _progress(total: int) -> Iterator[Callable[[int], None]]:
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda _: None
        return
    from rich import progress
    from rich.console import Console

    columns = (progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn())
    console = Console(stderr=True)
    with progress.Progress("Writing weights", *columns, console=console, transient=True) as bar:
        task = bar.add_task("", total=total)
        yield lambda size: bar.advance(task, size)
