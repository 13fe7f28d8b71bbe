"""Which of a model's weights an adapter's names mean. None is passed over without a word."""

from __future__ import annotations

from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import TypeVar

from attnc.checkpoints.peft import OTHER_BASE, Adapter
from attnc.checkpoints.stacks import OneEach
from attnc.checkpoints.tensors import HEAD, spellings
from attnc.diagnostics import did_you_mean, error
from attnc.ir.experts import Experts, Stack
from attnc.ir.model import Checkpoint, Model
from attnc.ir.program import Weight

_Change = TypeVar("_Change")


class Names:
    """With `tied`, the head has a name of its own though it is the table."""

    def __init__(self, model: Model, source: Checkpoint, *, tied: bool) -> None:
        self._renames, self._source = model.renames, source
        self._own = {weight.name for weight in model.weights} | ({HEAD} if tied else set())
        self._apart = {weight.name for weight in each_experts(model)}
        self._stacks = {stack.weight.name: stack for stack in matrices_of_experts(model)}
        # A family ignores a whole encoder by one note, and uses it when the spec asks for it.
        used = {
            ignored.note or ignored.pattern
            for ignored in model.ignored
            if any(fnmatchcase(name, ignored.pattern) for name in self._own)
        }
        self._unused = [i.pattern for i in model.ignored if (i.note or i.pattern) not in used]
        self._left_out: list[str] = []

    @property
    def notes(self) -> list[str]:
        if not self._left_out:
            return []
        first, *rest = self._left_out
        more = f" and {len(rest):,} more" if rest else ""
        return [f"The adapter's changes to unused tensors are left out: `{first}`{more}."]

    def find(self, name: str, *, or_an_experts: bool = False) -> str | None:
        """None if the model has no use for any part of what the tensor belongs to."""
        spelt = self._spelt(name)
        for own in spelt:
            if own in self._own or (or_an_experts and own in self._apart):
                return own
        if not any(fnmatchcase(each, pattern) for pattern in self._unused for each in spelt):
            message = f"the adapter changes `{name}`, which the model lacks"
            raise error(message, self._source.span, did_you_mean(name, self._own) or OTHER_BASE)
        self._left_out.append(name)
        return None

    def stacks(self, module: str, adapter: Adapter) -> dict[str, Stack]:
        """The module's stacks that the adapter targets, by its names and in the model's order."""
        names = {f"{module}.{ending.rpartition('.')[2]}" for ending in adapter.parameters}
        theirs = {own: name for name in names if adapter.targets(name) for own in self._spelt(name)}
        return {theirs[own]: stack for own, stack in self._stacks.items() if own in theirs}

    def add(self, changes: dict[str, _Change], own: str, change: _Change) -> None:
        if changes.setdefault(own, change) is not change:
            raise error(f"the adapter changes `{own}` under two names", self._source.span)

    def _spelt(self, name: str) -> list[str]:
        return [name, *spellings(name, self._renames)]


def each_experts(model: Model) -> Iterator[Weight]:
    """The matrices that adapters name where each expert was a module of its own."""
    return (weight for stack in matrices_of_experts(model) for weight in OneEach(stack).weights)


def matrices_of_experts(model: Model) -> Iterator[Stack]:
    ops = (tensor.op for program in model.programs for tensor in program.tensors)
    return (stack for op in ops if isinstance(op, Experts) for stack in (op.up, op.down))
