"""The integers of a checkpoint that was published quantised."""

from __future__ import annotations

from pathlib import Path

from attnc.checkpoints.adapters import open_weights
from attnc.checkpoints.formats.integers import kept_together
from attnc.checkpoints.formats.registry import check
from attnc.checkpoints.formats.scheme import scheme_of
from attnc.checkpoints.locate import locate
from attnc.checkpoints.tensors import Tensors
from attnc.diagnostics import AttncError
from attnc.ir.kept import Kept
from attnc.ir.model import Model
from attnc.ir.program import Weight


def fetched_integers(model: Model) -> dict[str, Kept]:
    """Of an adapted model. Its weights are downloaded only if the config says that it has any."""
    try:
        if not (model.checkpoint and states_integers(locate(model.checkpoint, weights=False))):
            return {}
    except AttncError:  # whatever reads the weights says so, if it matters
        return {}
    return integers_in(locate(model.checkpoint), model)


def states_integers(folder: Path) -> bool:
    scheme = scheme_of(folder / "config.json")
    return bool(scheme and check(scheme))


def integers_in(folder: Path, model: Model) -> dict[str, Kept]:
    tensors = open_weights(folder, model)
    return {w.name: kept for w in model.weights if (kept := _kept(tensors, w))}


def _kept(tensors: Tensors, weight: Weight) -> Kept | None:
    entries = [*tensors.holding(weight).values()]
    each = len(tensors.stacks[weight.name].stack.each) if weight.name in tensors.stacks else 1
    return kept_together(entries, each)
