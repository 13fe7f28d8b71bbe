"""What `compile` writes for a model's adapters, and how `verify` finds them again."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from attnc import manifest
from attnc.checkpoints import peft, whereabouts
from attnc.checkpoints.adapters import adapted, open_weights, switchable_factors
from attnc.checkpoints.fingerprint import file_digest
from attnc.checkpoints.locate import local_folder, locate
from attnc.checkpoints.published import fetched_integers
from attnc.commands.integers import known_integers, with_integers
from attnc.commands.specs import load_spec
from attnc.diagnostics import error
from attnc.ir.adapters import marker_inputs
from attnc.ir.model import Checkpoint, Model, Spec
from attnc.lowering.layouts import BrowserLayout
from attnc.lowering.pipeline import make_plan
from attnc.lowering.plan import Plan
from attnc.options import Options, StrPath, check_names


@dataclass(frozen=True)
class Adapters:
    """The folders of a model's adapters."""

    merged: Path | None = None
    switchable: Mapping[str, Path] = field(default_factory=dict)


def adapted_plan(
    spec: StrPath, options: Options, layout: BrowserLayout | None = None, *, download: bool = True
) -> Plan:
    """The plan to compile. Unlike the one that `explain` shows, it follows the adapters."""
    check_names(options)
    loaded = with_checkpoints(load_spec(spec, options), options, download=download)
    return make_plan(loaded, options, layout)


def with_checkpoints(spec: Spec, options: Options, *, download: bool = True) -> Spec:
    """The spec as its adapters and a quantised checkpoint change it."""
    changed = adapted(spec, download=download)
    found = fetched_integers(changed.model) if download else known_integers(spec)
    return with_integers(changed, options, found)


def adapters_in(model: Model) -> Adapters:
    switchable = {name: locate(source) for name, source in model.switchable}
    return Adapters(locate(model.adapter) if model.adapter else None, switchable)


def adapter_files(plan: Plan, checkpoint: Path) -> dict[str, bytes]:
    """The file of each switchable adapter, by its name in the model folder."""
    model = plan.model
    if not model.switchable:
        return {}
    from attnc.checkpoints.adapter_file import adapter_file  # only these need FlatBuffers

    base, dtype = open_weights(checkpoint, model), plan.target.dtype
    factors = {name: switchable_factors(source, model, base) for name, source in model.switchable}
    return {
        manifest.adapter_file(name): adapter_file(
            own, model.decoder, dtype, marker_inputs(factors).get(name)
        )
        for name, own in factors.items()
    }


def adapter_notes(model: Model) -> list[str]:
    if model.adapter:
        vocab = model.stated.vocab if model.stated else model.vocab
        resized = f" Its vocabulary has {model.vocab:,} tokens." if vocab != model.vocab else ""
        return [f"The adapter {model.adapter.location} is merged in.{resized}"]
    files = ", ".join(manifest.adapter_file(name) for name, _ in model.switchable)
    return [f"The switchable adapters are {files}."] if files else []


def adapter_keys(model: Model) -> manifest.AdapterKeys:
    keys = manifest.AdapterKeys()
    if model.adapter:
        keys["adapter"] = _entry(model.adapter)
    if model.switchable:
        keys["switchable_adapters"] = {name: _entry(source) for name, source in model.switchable}
    return keys


def adapters_of(folder: Path, described: manifest.Manifest | None, options: Options) -> Adapters:
    """Those that the options name, or else those that the folder was compiled with."""
    merged = described.get("adapter") if described else None
    entries = described.get("switchable_adapters", {}) if described else {}
    given = options.get("switchable_adapters") or {}
    if unknown := given.keys() - entries.keys():
        hint = f"it has {', '.join(entries)}" if entries else None
        raise error(f"{folder} has no switchable adapter `{min(unknown)}`", hint=hint)
    switchable = {
        name: _named(given[name]) if name in given else _found(entry, f"switchable-adapter {name}=")
        for name, entry in entries.items()
    }
    if (named := options.get("adapter")) is not None:
        return Adapters(_named(named), switchable)
    return Adapters(_found(merged, "adapter ") if merged else None, switchable)


def _entry(source: Checkpoint) -> manifest.Adapter:
    folder = locate(source)
    digest = file_digest(folder / peft.WEIGHTS)
    if not local_folder(source):
        return manifest.Adapter(location=source.location, revision=folder.name, sha256=digest)
    configs = whereabouts.configs_digest(folder)
    whereabouts.remember(digest, configs, folder)
    return manifest.Adapter(location=folder.name, revision=None, sha256=digest, configs=configs)


def _found(entry: manifest.Adapter, flag: str) -> Path:
    if entry["revision"]:
        return locate(Checkpoint(entry["location"], entry["revision"], Path.cwd(), None))
    digest, configs = entry["sha256"], entry.get("configs")
    for place in (*whereabouts.recall(digest, configs), Path(entry["location"])):
        same = (file := place / peft.WEIGHTS).is_file() and file_digest(file) == digest
        if same and configs in (None, whereabouts.configs_digest(place)):
            return place
    raise error(
        f"the local adapter `{entry['location']}` is not where it was, or has been saved again",
        hint=f"name it with `--{flag}DIR|ID`",
    )


def _named(place: StrPath) -> Path:
    folder = locate(Checkpoint(os.fspath(place), None, Path.cwd(), None))
    peft.read_adapter(folder)  # PEFT's own refusals say less
    return folder
