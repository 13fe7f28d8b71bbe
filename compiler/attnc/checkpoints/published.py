"""What becomes of a checkpoint that was published quantised, and what its user is told."""

from __future__ import annotations

from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from attnc.checkpoints.adapters import open_weights
from attnc.checkpoints.formats.integers import kept_together
from attnc.checkpoints.formats.registry import check
from attnc.checkpoints.formats.scheme import scheme_of
from attnc.checkpoints.locate import local_folder, locate
from attnc.checkpoints.tensors import Tensors
from attnc.diagnostics import AttncError
from attnc.ir.kept import Kept
from attnc.ir.model import Spec
from attnc.ir.program import Weight
from attnc.lowering.quantisation import keepable
from attnc.options import Options, Quant


def as_published(spec: Spec, options: Options, *, download: bool = True) -> Spec:
    """An adapted spec, with the checkpoint's integers that its target keeps.

    They are kept if it states no `quant`, or their own. Without `download`, only if they are here.
    """
    model, target = spec.model, spec.target
    if not (folder := _with_integers(spec, download)):
        return spec
    tensors = open_weights(folder, model)
    found = {w.name: kept for w in model.weights if (kept := _kept(tensors, w))}
    if not found:
        return spec
    own = _quant(min(kept.bits for kept in found.values()))
    unstated = options.get("quant") is None and "quant" not in spec.spans

    def is_kept(name: str, kept: Kept) -> bool:
        overrides = (q for pattern, q in target.quant_overrides if fnmatchcase(name, pattern))
        if override := next(overrides, None):
            return override == _quant(kept.bits)
        return unstated or target.quant == own

    model = replace(model, kept=keepable(model, {n: k for n, k in found.items() if is_kept(n, k)}))
    if unstated and model.kept:  # it is a quantised build, whose other matrices stay floats
        overrides = (*target.quant_overrides, ("*", "none"))
        target = replace(target, quant=own, quant_overrides=overrides)
    return replace(spec, model=model, target=target)


def _with_integers(spec: Spec, download: bool) -> Path | None:
    """The checkpoint's folder, if its config says that it has any. Only then is it downloaded."""
    if not (source := spec.model.checkpoint):
        return None
    try:
        folder = locate(source, weights=False) if download else local_folder(source)
        scheme = folder and scheme_of(folder / "config.json")
        if not (folder and scheme and check(scheme)):
            return None
    except AttncError:  # whatever reads the weights says so, if it matters
        return None
    if download:
        return locate(source)
    return folder if any(folder.glob("*.safetensors")) else None


def _kept(tensors: Tensors, weight: Weight) -> Kept | None:
    entries = [*tensors.holding(weight).values()]
    each = len(tensors.stacks[weight.name].stack.each) if weight.name in tensors.stacks else 1
    return kept_together(entries, each)


def _quant(bits: int) -> Quant:
    return "int4" if bits == 4 else "int8"
