"""Tells what a build made of a checkpoint that was published quantised."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from attnc.checkpoints.formats.coded import Coded
from attnc.checkpoints.formats.integers import Integers
from attnc.checkpoints.tensors import Tensors
from attnc.diagnostics import Diagnostic, warning
from attnc.lowering.plan import Plan
from attnc.lowering.storage import Dense, IntegerRows, Quantised, Stored
from attnc.reports.summary import size

_MUCH_LARGER = 1.5
_KEPT, _DECODED, _FINER, _TWICE = "kept", "decoded", "finer", "twice"


def requantisation(plan: Plan, tensors: Tensors) -> tuple[list[str], list[Diagnostic]]:
    """Notes, and warnings of a second rounding or of a much larger size."""
    labels: dict[str, set[str]] = defaultdict(set)
    for item in plan.storage.items:
        weights = (part.weight for part in item.parts if part.weight)
        for entry in (entry for weight in weights for entry in tensors.holding(weight).values()):
            if isinstance(coded := entry.published, Coded):
                labels[_fate(item, coded)].add(coded.label)
    if not labels:
        return [], []
    told = {fate: f"checkpoint's {' and '.join(sorted(of))} weights" for fate, of in labels.items()}
    notes, warnings = [], []
    if _KEPT in told:
        notes.append(f"The {told[_KEPT]} are kept as they are.")
    elif told.keys() == {_DECODED}:
        notes.append(f"The {told[_DECODED]} are decoded exactly.")
    if _FINER in told:
        notes.append(f"The {told[_FINER]} are rounded twice, the second time to 8 bits.")
    if _TWICE in told:
        hint = "leave `quant` out to keep integers as they are, or compile the unquantised original"
        if plan.model.adapter:
            hint = "`--switchable-adapter` leaves the base's weights as they are"
        message = f"the {told[_TWICE]} are rounded twice, and the errors add up"
        warnings.append(warning(message, plan.spec.spans.get("quant"), hint))
    return notes, [*warnings, *_growth(plan, tensors, rounded=not told.keys() <= {_KEPT, _DECODED})]


def _fate(item: Stored | IntegerRows, coded: Coded) -> str:
    if isinstance(item, Dense):
        return _DECODED
    if isinstance(item, Quantised) and (item.kept or item.exact):
        return _KEPT
    return _TWICE if item.bits == 4 or isinstance(coded, Integers) else _FINER


def _growth(plan: Plan, tensors: Tensors, *, rounded: bool) -> Iterator[Diagnostic]:
    sources = {source for entry in tensors.entries.values() for source in entry.sources}
    before, after = sum(source.end - source.start for source in sources), plan.storage.bytes
    if after >= _MUCH_LARGER * before:
        hint = "`--quant int8` or `int4` is smaller, and rounds them again"
        if plan.model.kept:
            hint = f"`--quant {plan.target.quant}` keeps its integers, and rounds its floats too"
        elif rounded:
            hint = "`--quant int4` is smaller, and less accurate"
        growth = f"{after / before:.1f} times the checkpoint's {size(before)}"
        yield warning(f"the weights take {size(after)}, {growth}", hint=hint)
