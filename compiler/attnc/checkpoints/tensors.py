"""Matches a checkpoint's tensors with a model's weights. Any difference is an error."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnc.checkpoints.formats.coded import Coded
from attnc.checkpoints.formats.integers import Field, Integers, in_blocks
from attnc.checkpoints.formats.registry import read_weights
from attnc.checkpoints.formats.scheme import ORIGINAL
from attnc.checkpoints.peft import is_adapter
from attnc.checkpoints.shards import BLOCK_ELEMENTS, FLOATS, STRIP, Entry
from attnc.checkpoints.stacks import Layout, layouts, layouts_in
from attnc.diagnostics import AttncError, Diagnostic, did_you_mean, error
from attnc.ir.experts import Experts
from attnc.ir.model import Model
from attnc.ir.program import Linear, Lookup, Weight, weights_of
from attnc.lowering.storage import Part

_MOST_REPORTED = 6
HEAD = "lm_head.weight"  # transformers' name


@dataclass(frozen=True)
class Tensors:
    """`entries` has each weight of the model by name. `notes` tell what was left out on purpose.

    In place of a stack of experts' weights it has the tensors of that stack's layout.
    """

    entries: Mapping[str, Entry]
    notes: tuple[str, ...]
    stacks: Mapping[str, Layout] = field(default_factory=dict)

    def read(self, weight: Weight) -> NDArray[np.float32]:
        """A whole weight, in the checkpoint's shape."""
        if weight.name in self.stacks:
            return self.stacks[weight.name].read(self.entries)
        return self.entries[weight.name].whole().astype(np.float32).reshape(weight.shape)

    def blocks(self, part: Part) -> Iterator[NDArray[Any]]:
        """A part's rows, a bounded number at a time, in the checkpoint's element type."""
        if part.weight is None:
            return iter([np.zeros((part.rows, 1), np.float32)])
        if part.stacked:
            return self.stacks[part.weight.name].blocks(self.entries, part.interleaved)
        return _blocks(self.entries[part.weight.name], part.rows, part.transposed)

    def holding(self, weight: Weight) -> dict[str, Entry]:
        """The entries of a weight, by name: one, or those of its stack's layout."""
        held = self.stacks[weight.name].weights if weight.name in self.stacks else (weight,)
        return {each.name: self.entries[each.name] for each in held}

    def integers(self, part: Part, field: Field, block: int) -> Iterator[NDArray[Any]]:
        """As `blocks`, but the checkpoint's own codes, scales or zero points."""
        assert part.weight
        views = {n: in_blocks(e, field, block) for n, e in self.holding(part.weight).items()}
        return replace(self, entries=views).blocks(part)

    def orders(self, part: Part) -> Iterator[NDArray[np.intp]]:
        """The columns in the order that `integers` has them, for each expert or the one matrix."""
        assert part.weight
        each = len(self.stacks[part.weight.name].stack.each) if part.stacked else 1
        for entry in [*self.holding(part.weight).values()][::each]:
            assert isinstance(entry, Integers)
            yield np.arange(entry.size[1]) if (order := entry.order()) is None else order


def open_checkpoint(folder: Path, model: Model, any_rows: Collection[str] = ()) -> Tensors:
    """Read the headers, and check that the model uses each tensor and finds each that it needs.

    The tensors named in `any_rows` are about to be replaced, and may have another vocabulary.
    """
    assert not model.adapter, "`open_weights` merges an adapter"
    if is_adapter(folder):
        raise error(
            f"{folder} is a PEFT adapter, not a whole model",
            model.checkpoint.span if model.checkpoint else None,
            "give it as `--adapter` and its base as `--weights`, or run `attnc init` on it",
        )
    tensors = [tensor for program in model.programs for tensor in program.tensors]
    plain = weights_of(tensor for tensor in tensors if not isinstance(tensor.op, Experts))
    mixtures = [tensor.op.stacks for tensor in tensors if isinstance(tensor.op, Experts)]
    stacks = [stack for own in mixtures for stack in own]
    possible = {w.name for stack in stacks for layout in layouts(stack) for w in layout.weights}
    possible |= {weight.name for weight in plain}
    found = _renamed(_with_prefix(read_weights(folder), model, possible), model.renames, possible)
    laid_out = {x.stack.weight.name: x for own in mixtures for x in layouts_in(found, own)}
    of_experts = {w: layout for layout in laid_out.values() for w in layout.weights}
    transposed = {w.name for w, layout in of_experts.items() if layout.transposed}
    linears = (tensor.op for tensor in tensors if isinstance(tensor.op, Linear))
    transposed |= {op.weight.name for op in linears if op.transposed}
    for name in transposed & found.keys():
        if isinstance(entry := found[name], Coded):
            found[name] = entry.for_transposed()
    wanted = {weight.name: weight for weight in (*plain, *of_experts)}
    for table in _tied_tables(model):
        if table.name not in found and HEAD in found and HEAD not in wanted:
            found[table.name] = found.pop(HEAD)
    for name in found.keys() & any_rows:
        shape = found[name].shape[:1] + wanted[name].shape[1:]
        wanted[name] = replace(wanted[name], shape=shape)
    spare = {name: entry for name, entry in found.items() if name not in wanted}

    notes = []
    for ignored in model.ignored:
        names = [
            name
            for name, entry in spare.items()
            if fnmatchcase(name, ignored.pattern) or fnmatchcase(entry.name, ignored.pattern)
        ]
        spare = {name: spare[name] for name in sorted(spare.keys() - names)}
        if names and ignored.note:
            notes.append(ignored.note)

    problems = _report(_mismatches(wanted.values(), found, spare))
    # After a mismatch the spare tensors are mostly its echo, such as the same one misspelt.
    problems = problems or _report(_unused(model, found, spare))
    if problems:
        raise AttncError(*problems)
    return Tensors({name: found[name] for name in wanted}, tuple(dict.fromkeys(notes)), laid_out)


def possible_notes(model: Model) -> list[str]:
    """With no checkpoint to read: the notes about parts of which the model uses nothing."""
    used = {
        ignored.note
        for ignored in model.ignored
        if any(fnmatchcase(weight.name, ignored.pattern) for weight in model.weights)
    }
    return [*dict.fromkeys(i.note for i in model.ignored if i.note and i.note not in used)]


def _blocks(entry: Entry, rows: int, transposed: bool = False) -> Iterator[NDArray[Any]]:
    step = max(BLOCK_ELEMENTS * rows // math.prod(entry.shape), 1)
    strip = step * (STRIP if entry.scattered(transposed) else 1)
    for first in range(0, rows, strip):
        read = entry.rows(rows, first, min(first + strip, rows), transposed)
        yield from (read[start : start + step] for start in range(0, len(read), step))


def _with_prefix(entries: Mapping[str, Entry], model: Model, wanted: set[str]) -> dict[str, Entry]:
    """A model that was saved without its head lacks the first part of every name."""
    prefix = model.weights[0].name.partition(".")[0] + "."

    def known(name: str) -> bool:
        return not wanted.isdisjoint([name, *spellings(name, model.renames)])

    bare = {n for n in entries if not known(n) and known(prefix + n) and prefix + n not in entries}
    return {prefix + name if name in bare else name: entry for name, entry in entries.items()}


def spellings(name: str, renames: Iterable[tuple[str, str]]) -> list[str]:
    """A rename replaces a prefix or, if both its sides begin with `*`, any part of the name."""
    found = []
    for old, new in renames:
        if old.startswith("*"):
            found += [name.replace(old[1:], new[1:], 1)] if old[1:] in name else []
        elif name.startswith(old):
            found.append(new + name.removeprefix(old))
    return found


def _tied_tables(model: Model) -> list[Weight]:
    ops = [tensor.op for tensor in model.decoder.tensors]
    multiplied = {op.weight for op in ops if isinstance(op, Linear)}
    return [op.table for op in ops if isinstance(op, Lookup) and op.table in multiplied]


def _renamed(
    entries: Mapping[str, Entry], renames: Iterable[tuple[str, str]], wanted: Collection[str]
) -> dict[str, Entry]:
    """A tensor keeps its name if the model knows it, and else takes the first rename that fits."""
    found = {name: entry for name, entry in entries.items() if name in wanted}
    for name, entry in entries.items():
        if name not in wanted:
            free = [n for n in spellings(name, renames) if n not in found and n not in entries]
            found[next((n for n in free if n in wanted), free[0] if free else name)] = entry
    return found


def _mismatches(
    weights: Iterable[Weight], found: Mapping[str, Entry], spare: Mapping[str, Entry]
) -> Iterator[Diagnostic]:
    hinted: set[str] = set()
    for weight in weights:
        entry = found.get(weight.name)
        named = (f"named at {weight.span}",) if weight.span != weight.origin else ()
        if entry is None:
            message = f"the checkpoint has no tensor `{weight.name}`"
            hint = "check the spec's layers, biases and tied head against the checkpoint's config"
            if _kind(weight.name) not in hinted and len(hinted) < _MOST_REPORTED:
                hinted.add(_kind(weight.name))  # the search is too slow to do for every layer
                hint = did_you_mean(weight.name, (e.name for e in spare.values())) or hint
        elif entry.dtype not in FLOATS:
            message = (
                f"`{entry.name}` is stored as {entry.dtype}, and attnc reads F32, F16 and BF16"
            )
            hint = ORIGINAL
        elif entry.shape != weight.shape:
            message = (
                f"`{entry.name}` has the shape {list(entry.shape)} in the checkpoint, "
                f"but the spec needs {list(weight.shape)}"
            )
            hint = "check the spec's sizes against the checkpoint's config"
        else:
            continue
        yield Diagnostic(message, weight.origin, hint, named)


def _unused(
    model: Model, found: Mapping[str, Entry], spare: Mapping[str, Entry]
) -> Iterator[Diagnostic]:
    tied = _tied_tables(model)
    modules = {weight.name.rpartition(".")[0]: weight for weight in model.weights}
    for name, entry in spare.items():
        like = [t for t in tied if found[t.name].shape == entry.shape and entry.dtype in FLOATS]
        if any(same_numbers(entry, found[table.name]) for table in like):
            continue
        if _is_padding(name, entry, found):
            continue
        if like:
            yield Diagnostic(
                f"the spec ties the head to `{like[0].name}`, "
                f"but the checkpoint also has `{entry.name}`, which differs from it",
                like[0].origin,
                "untie the head in the spec",
            )
        else:
            sibling = modules.get(name.rpartition(".")[0])
            yield Diagnostic(
                f"the spec does not use the checkpoint's tensor `{entry.name}`",
                sibling.origin if sibling else model.span,
                "make the spec use it or, if the model is right without it, list it in `ignore`",
            )


def _is_padding(name: str, entry: Entry, found: Mapping[str, Entry]) -> bool:
    """AutoGPTQ saves a bias of zeros for a linear that has none."""
    module, _, ending = name.rpartition(".")
    beside_codes = isinstance(found.get(f"{module}.weight"), Integers)
    return ending == "bias" and beside_codes and entry.dtype in FLOATS and not entry.whole().any()


def same_numbers(one: Entry, other: Entry) -> bool:
    pairs = zip(_blocks(one, one.shape[0]), _blocks(other, other.shape[0]), strict=True)
    return all(np.array_equal(a.astype(np.float32), b.astype(np.float32)) for a, b in pairs)


def _report(problems: Iterable[Diagnostic]) -> list[Diagnostic]:
    """One diagnostic for a mistake that every layer repeats, and only the first few of those."""
    kinds: dict[str, list[Diagnostic]] = defaultdict(list)
    for problem in problems:
        kinds[_kind(problem.message)].append(problem)
    shown = [
        replace(first, notes=(*first.notes, f"the same holds for {len(rest)} more like it"))
        if rest
        else first
        for first, *rest in list(kinds.values())[:_MOST_REPORTED]
    ]
    if hidden := sum(map(len, list(kinds.values())[_MOST_REPORTED:])):
        shown += error(f"{hidden} more tensors do not match the spec").diagnostics
    return shown


def _kind(text: str) -> str:
    return re.sub(r"\.\d+\.", ".N.", text)
