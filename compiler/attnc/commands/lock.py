"""`attnc lock`, `check` and `bump`. None needs weights, a network, or ONNX."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Unpack

from attnc._version import __version__
from attnc.commands.arguments import Progress, quiet
from attnc.commands.integers import Found, known_integers, unknown_integers, with_integers
from attnc.commands.specs import load_spec
from attnc.diagnostics import AttncError, Diagnostic, error, raise_together, warning
from attnc.frontend.modules import read_files
from attnc.ir import canonical
from attnc.locking import lockfile
from attnc.locking.changes import Change, compare, counts_an_operator, describe
from attnc.locking.digests import wording
from attnc.locking.integers import origin, recorded
from attnc.locking.older import as_known_to
from attnc.locking.pins import with_pin
from attnc.locking.record import Record, record
from attnc.lowering.pipeline import make_plan
from attnc.lowering.plan import Plan
from attnc.options import Options, StrPath, check_names
from attnc.targets.table import CAPABILITIES, is_newer
from attnc.textfiles import replace_file


@dataclass(frozen=True)
class Checked:
    """A spec that plans. `changes` lead from its lock to the present, and `cause` says why."""

    spec: Path
    targets: tuple[str, ...]
    changes: tuple[Change, ...]
    cause: str | None
    warnings: tuple[Diagnostic, ...]
    _edited: bool = field(default=True, repr=False)

    @property
    def ok(self) -> bool:
        return not self.changes

    def __str__(self) -> str:
        if self.ok:
            return f"{self.spec}: ok ({', '.join(self.targets)})"
        heading = f"{lockfile.path_for(self.spec)} is stale: {self.cause}"
        return "\n".join([heading, *describe(self.changes, edited=self._edited)])


@dataclass(frozen=True)
class Bumped:
    """What a new pin changes. `written` lists the spec and its lock, if they were written."""

    spec: Path
    changes: tuple[Change, ...]
    written: tuple[Path, ...]
    warnings: tuple[Diagnostic, ...]
    _verbose: bool = field(default=False, repr=False)

    def __str__(self) -> str:
        shown = [c for c in self.changes if self._verbose or not counts_an_operator(c)]
        lines = describe(shown) if self.changes else [f"{self.spec} already has that pin"]
        if len(shown) < len(self.changes):
            lines.append("`--verbose` adds the count of each operator that changes")
        if self.changes and all(change.path in (("ort",), ("genai",)) for change in self.changes):
            lines.append("the plan stays as it is")
        return "\n".join([*lines, *(f"wrote {path}" for path in self.written)])


def lock(spec: StrPath, *, progress: Progress = quiet) -> Path:
    """Write `SPEC.lock`, a record of each target's plan and operator counts, and return its path.

    It replaces only a lock file of attnc's. `progress` is given each warning.
    """
    path = Path(spec)
    records, warnings, integers = _records(path, {}, locking=True)
    for each in warnings:
        progress(each)
    digest = wording(read_files(path))
    new = lockfile.Lock(__version__, canonical.FORM, digest, records, integers or None)
    return lockfile.write(path, new)


def check(spec: StrPath, *, locked: bool = False, **options: Unpack[Options]) -> Checked:
    """Plan every target of a spec, or the one named. A spec that does not plan raises.

    With `locked`, compare the plans with `SPEC.lock`: the result's `ok` is false if it is stale.
    """
    path = Path(spec)
    check_names(options)
    if locked:
        _refuse_overrides("--locked", options)
    records, warnings, integers = _records(path, options)
    if not locked:
        return Checked(path, tuple(records), (), None, warnings)
    old = lockfile.read(path)
    every = options.get("target") is None
    before = {name: kept for name, kept in old.targets.items() if every or name in records}
    changes = compare(before, as_known_to(old, records) if _is_older(old) else records)
    edited = old.spec != wording(read_files(path))
    cause = _cause(old, edited) if changes else None
    if changes and every and not edited and integers != (old.integers or {}):
        cause = "the checkpoint is not quantised as the lock says"
    return Checked(path, tuple(records), changes, cause, warnings, edited)


def bump(
    spec: StrPath, *, write: bool = False, verbose: bool = False, **options: Unpack[Options]
) -> Bumped:
    """What pinning every target, or the one named, to the release `ort` would change.

    With `write`, edit the pins in place and write the lock. If either fails, nothing is changed.
    `verbose` adds operator counts to the text.
    """
    path = Path(spec)
    check_names(options)
    if options.get("ort") is None:
        raise error("there is no release to bump to", hint='give one, like `ort="1.28"`')
    unpinned: Options = {**options, "ort": None}
    if write:
        _refuse_overrides("--write", unpinned)
    before, _, _ = _records(path, unpinned)
    after, warnings, _ = _records(path, options, locking=write)
    written = _write_pin(path, after) if write else ()
    return Bumped(
        path, compare(before, after), written, (*warnings, *_lowered(before, after)), verbose
    )


def _lowered(before: Mapping[str, Record], after: Mapping[str, Record]) -> Iterator[Diagnostic]:
    for name in before:
        old, new = before[name]["ort"], after[name]["ort"]
        if is_newer(old, new):
            hint = "`--target NAME` moves one target alone" if len(before) > 1 else None
            yield warning(f"this lowers the pin of `{name}` from {old} to {new}", hint=hint)


def _records(
    spec: Path, options: Options, locking: bool = False
) -> tuple[dict[str, Record], tuple[Diagnostic, ...], Record]:
    """With the warnings, and what the lock keeps of quantised checkpoints."""
    names: Iterable[str | None] = [options.get("target")]
    if options.get("target") is None:
        names = [block.name.text for block in read_files(spec)[-1].module.blocks("target")] or names
    plans, errors = [], []
    integers: dict[str, Found] = {}
    for name in names:
        chosen: Options = {**options, "target": name}
        try:
            loaded = load_spec(spec, chosen)
            if found := known_integers(loaded):
                integers[origin(loaded.model)] = {**integers.get(origin(loaded.model), {}), **found}
            elif found is None and locking:
                raise AttncError(replace(unknown_integers(loaded), level="error"))
            plans.append(make_plan(with_integers(loaded, chosen, found), chosen))
        except AttncError as mistake:
            errors.append(mistake)
    errors += (refusal for planned in plans if locking for refusal in _undriven(planned))
    raise_together(errors)
    warnings = dict.fromkeys(each for planned in plans for each in planned.warnings)
    records = {planned.target.name: record(planned) for planned in plans}
    return records, tuple(warnings), {name: recorded(found) for name, found in integers.items()}


def _undriven(planned: Plan) -> Iterator[AttncError]:
    """A lock vouches that the pinned releases run the model."""
    target, spans = planned.target, planned.spec.spans
    needed = (name for name in planned.relies_on if CAPABILITIES[name].product == "genai")
    if lacks := [target.lack(name) for name in needed if not target.supports(name)]:
        yield error(
            f"genai cannot drive target `{target.name}` with ORT pinned to {target.ort}",
            spans.get("genai") or spans.get("ort"),
            "pin a newer release or, if the target is not for genai, add `io = explicit` to it",
            lacks,
        )


def _write_pin(spec: Path, records: Mapping[str, Record]) -> tuple[Path, ...]:
    lockfile.require_replaceable(lockfile.path_for(spec))
    original, pin = spec.read_bytes(), next(iter(records.values()))["ort"]
    edited = with_pin(read_files(spec)[-1], original, records, pin)
    if edited == original:
        return (lock(spec),)
    replace_file(spec, edited)
    try:
        return spec, lock(spec)
    except BaseException:
        replace_file(spec, original)
        raise


def _is_older(old: lockfile.Lock) -> bool:
    return old.canonical_form is None or is_newer(__version__, old.attnc)


def _cause(old: lockfile.Lock, edited: bool) -> str:
    if old.attnc == __version__ and not _is_older(old):
        return "the spec has changed" if edited else "the lock was edited, or attnc itself was"
    age = "a newer" if _is_older(old) else "an older"
    versions = f"{age} attnc ({__version__}) than the one that wrote the lock ({old.attnc})"
    if edited:
        return f"the spec has changed, and this is {versions}"
    return f"the spec is unchanged, and the cause is {versions}"


def _refuse_overrides(flag: str, options: Options) -> None:
    for name, value in options.items():
        if name != "target" and value not in (None, [], {}):
            other = "--feature" if name == "features" else f"--{name}"
            raise error(
                f"`{other}` cannot be combined with `{flag}`",
                hint="a lock records the spec as it is written, so make that change in the spec",
            )
