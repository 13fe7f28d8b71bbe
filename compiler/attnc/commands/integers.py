"""A quantised checkpoint's integers change the plan. This finds them with no network."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from attnc.checkpoints.formats.scheme import scheme_of
from attnc.checkpoints.places import on_this_disk
from attnc.diagnostics import AttncError, Diagnostic, warning
from attnc.ir.kept import Kept
from attnc.ir.model import Spec
from attnc.locking import lockfile
from attnc.locking.integers import recalled
from attnc.lowering.quantisation import keeping
from attnc.options import Options

Found = Mapping[str, Kept]


def known_integers(spec: Spec) -> Found | None:
    """From the checkpoint if it is on this disk, or else from the spec's lock.

    None if a config says that there are some, and neither tells which.
    """
    if not spec.model.checkpoint:
        return {}
    expected = False
    with suppress(AttncError):  # whatever reads the weights says what is wrong with them
        folder = on_this_disk(spec.model.checkpoint)
        if folder and (config := folder / "config.json").is_file():
            if not scheme_of(config):
                return {}
            from attnc.checkpoints import adapters, published  # slow to import

            if not (expected := published.states_integers(folder)):
                return {}
            source = spec.model.adapter
            adapter = on_this_disk(source) if source else None
            if adapter or not source:
                return published.integers_in(folder, adapters.with_merged(spec.model, adapter))
    with suppress(AttncError):
        if (found := recalled(lockfile.read(spec.path).integers, spec.model)) is not None:
            return found
    return None if expected else {}


def with_integers(spec: Spec, options: Options, found: Found | None) -> Spec:
    if found is None:
        return replace(spec, warnings=(*spec.warnings, unknown_integers(spec)))
    return keeping(spec, options, found)


def unknown_integers(spec: Spec) -> Diagnostic:
    assert spec.model.checkpoint
    return warning(
        "the quantised weights are absent or unreadable, so the plan is that of floats",
        spec.model.checkpoint.span,
        "`attnc compile` fetches and checks them; after `attnc lock`, planning needs none",
    )
