"""`attnc compile`: write a model folder."""

from __future__ import annotations

import hashlib
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Unpack

from attnc import manifest
from attnc.checkpoints.agreement import disagreements
from attnc.checkpoints.datafile import write_data
from attnc.checkpoints.fingerprint import fingerprint
from attnc.checkpoints.locate import local_folder, locate
from attnc.checkpoints.scales import calibrated
from attnc.checkpoints.tensors import open_checkpoint, possible_notes
from attnc.checkpoints.tokenizer import Tokenizer, read_tokenizer
from attnc.commands.plan import Explanation
from attnc.commands.plan import plan as plan_spec
from attnc.diagnostics import Diagnostic, error, warning
from attnc.emission import configs, graphs, report
from attnc.lowering.plan import Plan
from attnc.lowering.storage import DATA_FILE
from attnc.options import Options, StrPath
from attnc.output.folder import Data, Folder, claim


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
    _no_weights: bool = field(repr=False)

    @property
    def explanation(self) -> Explanation:
        """The plan that the folder follows."""
        return Explanation(self._plan)

    def __str__(self) -> str:
        outcome = f"Wrote {self.folder}" if self.written else f"{self.folder} is up to date"
        if self.written and DATA_FILE not in self.written and not self._no_weights:
            outcome += f", keeping {DATA_FILE}"
        return "\n".join([report.summary(self._plan), *self.notes, outcome])


def compile(
    spec: StrPath,
    out: StrPath | None = None,
    *,
    no_weights: bool = False,
    **options: Unpack[Options],
) -> Compiled:
    """Compile a spec into the folder `out`, by default `out/<spec name>`.

    The folder changes in one step, and only in files that attnc wrote. Its data file is kept if
    the weights are the same. With `no_weights`, no data file is written and nothing is downloaded.
    Raises `AttncError` if the spec, the checkpoint or the folder is refused.
    """
    return compile_plan(plan_spec(spec, **options), _folder(spec, out), no_weights)


def compile_all(
    spec: StrPath,
    out: StrPath | None = None,
    *,
    no_weights: bool = False,
    **options: Unpack[Options],
) -> dict[str, Compiled]:
    """Compile each of a spec's targets into the sub-folder of `out` that has its name.

    Every target is planned before any is written.
    """
    if options.get("target") is not None:
        raise TypeError("compile_all() takes no `target`")
    first = plan_spec(spec, **options)
    plans = {first.target.name: first}
    for name in first.spec.target_names[1:]:
        options["target"] = name
        plans[name] = plan_spec(spec, **options)
    return {
        name: compile_plan(p, _folder(spec, out) / name, no_weights) for name, p in plans.items()
    }


def _folder(spec: StrPath, out: StrPath | None) -> Path:
    return Path("out", Path(spec).stem) if out is None else Path(out)


def compile_plan(plan: Plan, out: Path, no_weights: bool) -> Compiled:
    try:
        checkpoint = _checkpoint_folder(plan, no_weights)
        tokenizer = read_tokenizer(checkpoint, plan.model)
        if checkpoint and not no_weights:
            plan = calibrated(plan, checkpoint)
            data, weights, notes = _weights(plan, checkpoint)
        else:
            data, weights, notes = None, None, _notes_without_weights(plan, checkpoint)
        doubts = disagreements(checkpoint, plan.model, plan.capacity) if checkpoint else []
        with claim(out) as folder:
            doubts += _losses(folder, plan, with_data=data is not None)
            tokenizer = _sparing(folder, tokenizer)
            written = _write(plan, folder, tokenizer, data, weights)
    except OSError as problem:
        where = f": {problem.filename}" if problem.filename else ""
        raise error(
            f"cannot compile into {out}: {problem.strerror or problem}{where}",
            hint="check the free space and the permissions, or choose another folder with `-o`",
        ) from None
    warnings = (*plan.warnings, *tokenizer.warnings, *doubts)
    return Compiled(out, written, notes, warnings, plan, no_weights)


def _write(
    plan: Plan,
    folder: Folder,
    tokenizer: Tokenizer,
    data: Data | None,
    weights: manifest.Weights | None,
) -> tuple[str, ...]:
    from attnc.emission.onnx_model import to_bytes  # slow to import, and refusals do not need it

    genai = configs.config_files(plan, tokenizer.tokens, tokenizer.search, tokenizer.tags)
    files = {n: _json(c) for n, c in genai.items()}
    files |= {n: c for n, c in tokenizer.files.items() if not folder.lends(n, c)}
    built = graphs.build(plan)
    files |= {n: to_bytes(graph, plan.target, plan.storage.offsets) for n, graph in built.items()}
    names = sorted([*files, manifest.FILE, *([DATA_FILE] if data else [])])
    folder.require_free(names)

    described = configs.manifest(plan, tokenizer.tokens, tokenizer.tags, weights, names)
    described["limits"] += (*plan.storage.limits, *tokenizer.limits)
    described["graphs"] = {name: hashlib.sha256(files[name]).hexdigest() for name in built}
    if data:
        described["data_sha256"] = folder.provide(data)
    return folder.update({**files, manifest.FILE: _json(described)}, with_data=data is not None)


def _sparing(folder: Folder, tokenizer: Tokenizer) -> Tokenizer:
    """A folder that has the checkpoint's own tokenizer files keeps them as they are."""
    changed = {n: c for n, c in tokenizer.originals.items() if c != tokenizer.files[n]}
    if not (kept := [name for name, content in changed.items() if folder.lends(name, content)]):
        return tokenizer
    told = warning(
        f"kept the checkpoint's {' and '.join(kept)}, which onnxruntime-genai reads differently",
        hint="compile into another folder, where attnc can rewrite them",
    )
    return replace(tokenizer, files=tokenizer.originals, warnings=(*tokenizer.warnings, told))


def _losses(folder: Folder, plan: Plan, with_data: bool) -> Iterator[Diagnostic]:
    """Weights take long to write, so their loss is never silent."""
    if not folder.previous or DATA_FILE not in folder.owned:
        return
    old, target = folder.previous["contract"], plan.target
    if not with_data:
        yield Diagnostic(f"removed the old {DATA_FILE}, which may not fit this graph", level="note")
    elif (old["dtype"], old["quant"]) != (target.dtype, target.quant):
        was = old["dtype"] if old["quant"] == "none" else old["quant"]
        yield Diagnostic(f"replaced the folder's {was} build", level="note")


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


def _weights(plan: Plan, folder: Path) -> tuple[Data, manifest.Weights, tuple[str, ...]]:
    checkpoint, storage = plan.model.checkpoint, plan.storage
    assert checkpoint
    tensors = open_checkpoint(folder, plan.model)
    local = local_folder(checkpoint) is not None
    source = manifest.Weights(
        location=str(folder) if local else checkpoint.location,
        revision=None if local else folder.name,
        fingerprint=fingerprint(tensors, storage),
    )

    def write(path: Path) -> None:
        with _progress(storage.bytes) as advance:
            write_data(path, tensors, storage, advance)

    return Data(source["fingerprint"], storage.bytes, write), source, tensors.notes


def _notes_without_weights(plan: Plan, checkpoint: Path | None) -> tuple[str, ...]:
    notes = [
        *possible_notes(plan.model),
        f"The folder has no {DATA_FILE}, so the model cannot run.",
    ]
    if not checkpoint:
        notes.append("It has no tokenizer files, and only the spec's own stop tokens.")
    return tuple(notes)


def _json(data: object) -> bytes:
    return (json.dumps(data, indent=2) + "\n").encode()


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
