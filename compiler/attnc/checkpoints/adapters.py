"""Fits adapters to a model: one to merge into its weights, or several to switch between."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from attnc.checkpoints import peft
from attnc.checkpoints.adapter_names import Names, each_experts, matrices_of_experts
from attnc.checkpoints.computed import like
from attnc.checkpoints.expert_factors import of_experts
from attnc.checkpoints.locate import local_folder, locate
from attnc.checkpoints.merging import Merged, factor_rows
from attnc.checkpoints.peft import OTHER_BASE, Adapter, Factors
from attnc.checkpoints.shards import Entry
from attnc.checkpoints.stacks import OneEach, Stacked, taken_apart
from attnc.checkpoints.tensors import HEAD, Tensors, open_checkpoint, same_numbers
from attnc.diagnostics import AttncError, Diagnostic, error, warning
from attnc.ir.adapters import head_of, off_grid, resized, token_tables, untied, with_low_ranks
from attnc.ir.experts import Stack
from attnc.ir.model import Checkpoint, Model, Spec
from attnc.ir.program import Linear, Weight

_MERGE_IT = "merge it with `--adapter`"


@dataclass
class _Changes:
    """An adapter's tensors by the model's names. If the head is tied to `table`, it is `HEAD`."""

    table: Weight | None
    saved: dict[str, Entry] = field(default_factory=dict)
    factors: dict[str, Factors] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def adapted(spec: Spec, *, download: bool = True) -> Spec:
    """The spec with the program that its adapters need. Its weights are not read.

    A merged adapter may resize the vocabulary and untie the head. Switchable ones add inputs.
    """
    model = spec.model
    sources = [*filter(None, [model.adapter]), *(source for _, source in model.switchable)]
    if not sources:
        return spec
    for source in sources:
        if not (download or local_folder(source)):
            message = f"the graph depends on the adapter `{source.location}`, which is not a folder"
            raise error(message, source.span, "`--no-weights` downloads nothing; leave it out")
    if model.adapter:
        changed = _for_merging(model, _changes(model.adapter, model))
    else:
        changed = _for_switching(model)
    doubts = (doubt for source in sources for doubt in _other_base(source, model))
    return replace(spec, model=replace(changed, stated=model), warnings=(*spec.warnings, *doubts))


def with_merged(model: Model, adapter: Path | None) -> Model:
    """The model as its spec states it, but with this adapter merged in, or with none at all."""
    source = Checkpoint(str(adapter), None, Path.cwd(), None) if adapter else None
    base = replace(model.stated or model, adapter=source, switchable=())
    return replace(_for_merging(base, _changes(source, base)), stated=base) if source else base


def open_weights(folder: Path, model: Model) -> Tensors:
    """The checkpoint of an adapted model, with its adapter merged in as the rows are read."""
    if not (model.adapter or model.switchable):
        return open_checkpoint(folder, model)
    assert model.stated, "the model has not been adapted"
    base = replace(model.stated, adapter=None, switchable=())
    if not model.adapter:
        tensors = open_checkpoint(folder, base)
        notes = (note for _, source in model.switchable for note in _changes(source, base).notes)
        return replace(tensors, notes=(*tensors.notes, *notes))
    changes = _changes(model.adapter, base)
    tensors = open_checkpoint(folder, base, any_rows=_by_token(base).keys() & changes.saved)
    entries = dict(tensors.entries)
    if changes.table:
        entries[HEAD] = entries[changes.table.name]
    entries |= changes.saved
    stacks = dict(tensors.stacks)
    for name, layout in tensors.stacks.items():
        if name in changes.saved:
            stacks[name] = Stacked(layout.stack)
        apart = OneEach(layout.stack)
        if name in entries and any(weight.name in changes.factors for weight in apart.weights):
            entries |= taken_apart(entries.pop(name), stacks[name])
            stacks[name] = apart
    flipped = _flipped(model, changes)
    for name, factors in changes.factors.items():
        own = entries[name]
        entries[name] = Merged(*like(own, own.shape), own, factors, name in flipped)
    if changes.table and HEAD not in (weight.name for weight in model.weights):
        del entries[HEAD]
    return Tensors(entries, (*tensors.notes, *changes.notes), stacks)


def switchable_factors(source: Checkpoint, model: Model, base: Tensors) -> Mapping[str, Factors]:
    """One adapter's factors. PEFT also saves some modules that it has not changed."""
    changes = _changes(source, model.stated or model)
    for name, entry in changes.saved.items():
        own = base.entries.get(changes.table.name if changes.table and name == HEAD else name)
        if not own or own.shape != entry.shape or not same_numbers(own, entry):
            message = f"a switchable adapter cannot replace a tensor, as `{entry.name}` does"
            raise error(message, source.span, _MERGE_IT, [f"the adapter is {source.location}"])
    return changes.factors


def _changes(source: Checkpoint, model: Model) -> _Changes:
    adapter = peft.read_adapter(locate(source))
    head, names = head_of(model.decoder), {weight.name for weight in model.weights}
    tied = head is not None and head.weight in token_tables(model.decoder) and HEAD not in names
    changes = _Changes(head.weight if head and tied else None)
    finder = Names(model, source, tied=tied)
    wrappers: dict[str, list[str]] = defaultdict(list)
    for module in adapter.pairs:
        wrappers[peft.unwrapped(module)].append(module)
    theirs: dict[str, str] = {}
    for module, modules in wrappers.items():
        name = f"{module}.weight"
        if stacks := finder.stacks(module, adapter):
            found = [*of_experts(adapter, modules, stacks)]
        elif own := finder.find(name, or_an_experts=True):
            found, theirs[own] = [(own, adapter.factors(each, name)) for each in modules], name
        else:
            continue
        for own, factors in found:
            finder.add(changes.factors, own, factors)
    for name, entry in adapter.saved.items():
        if own := finder.find(name):
            finder.add(changes.saved, own, entry)
            theirs[own] = name
    changes.notes = finder.notes
    if changes.table:
        _follow_tie(changes, changes.table.name, adapter, theirs)
    return changes


def _follow_tie(changes: _Changes, table: str, adapter: Adapter, theirs: Mapping[str, str]) -> None:
    """A tensor that is saved for one of a tied pair is the other's too."""
    for one, other in ((table, HEAD), (HEAD, table)):
        if one in theirs and (entry := adapter.shared(theirs[one])):
            changes.saved.setdefault(other, entry)


def _for_merging(model: Model, changes: _Changes) -> Model:
    if changes.table and not _stay_tied(changes, changes.table.name):
        model = replace(model, decoder=untied(model.decoder, HEAD))
    by_token = _by_token(model)
    sizes = {n: changes.saved[n].shape[:1] for n in by_token if n in changes.saved}
    if new := next((size for n, size in sizes.items() if size != by_token[n].shape[:1]), None):
        if left := [n for n in by_token if sizes.get(n) != new]:
            raise error(
                f"the adapter has a vocabulary of {new[0]}, but no `{left[0]}` of that size",
                hint="save it with `save_embedding_layers=True`",
            )
        grown = {w: replace(w, shape=(*new, *w.shape[1:])) for w in by_token.values()}
        model = replace(model, decoder=resized(model.decoder, grown))
    _check_shapes(model, changes)
    stacks = [stack for stack in matrices_of_experts(model) if _adapts(changes, stack)]
    return replace(model, decoder=off_grid(model.decoder, stacks)) if stacks else model


def _adapts(changes: _Changes, stack: Stack) -> bool:
    apart = (weight.name in changes.factors for weight in OneEach(stack).weights)
    return stack.weight.name in changes.saved or any(apart)


def _for_switching(model: Model) -> Model:
    if model.media:
        message = "onnxruntime-genai cannot switch adapters in a model that takes images or audio"
        raise error(message, model.switchable[0][1].span, f"{_MERGE_IT}, or compile text alone")
    linears = {t.op.weight.name for t in model.decoder.tensors if isinstance(t.op, Linear)}
    changed: set[str] = set()
    head = None
    for _, source in model.switchable:
        changes = _changes(source, model)
        head = HEAD if changes.table else None
        for name, factors in changes.factors.items():
            if factors.embedding or name not in {*linears, head}:
                message = f"a switchable adapter changes only the decoder's linears, not `{name}`"
                raise error(message, source.span, _MERGE_IT, [f"the adapter is {source.location}"])
        _check_shapes(model, replace(changes, saved={}))
        changed |= changes.factors.keys()
    return replace(model, decoder=with_low_ranks(model.decoder, changed, head))


def _stay_tied(changes: _Changes, table: str) -> bool:
    """Whether the adapter does the same to the table and to the head."""
    saved, head_saved = changes.saved.get(table), changes.saved.get(HEAD)
    if saved and head_saved:
        if saved.shape != head_saved.shape or not same_numbers(saved, head_saved):
            return False
    elif saved or head_saved:
        return False
    own, head = changes.factors.get(table), changes.factors.get(HEAD)
    if not (own and head):
        return own is head
    pairs = ((own.a, head.b), (head.a, own.b))
    return own.scale == head.scale and all(
        np.array_equal(factor_rows(a, True), factor_rows(b, False)) for a, b in pairs
    )


def _by_token(model: Model) -> dict[str, Weight]:
    """The weights that have a row for each token id."""
    head = head_of(model.decoder)
    weights = (*token_tables(model.decoder), *(head.weights if head else ()))
    return {weight.name: weight for weight in weights if weight.shape[0] == model.vocab}


def _flipped(model: Model, changes: _Changes) -> set[str]:
    """The weights that are [in, out]."""
    ops = (tensor.op for program in model.programs for tensor in program.tensors)
    transposed = {op.weight.name for op in ops if isinstance(op, Linear) and op.transposed}
    return transposed | {name for name, factors in changes.factors.items() if factors.embedding}


def _check_shapes(model: Model, changes: _Changes) -> None:
    shapes = {weight.name: weight.shape for weight in (*model.weights, *each_experts(model))}
    if changes.table:
        shapes.setdefault(HEAD, shapes[changes.table.name])
    found = [(name, entry.shape) for name, entry in changes.saved.items()]
    flipped = _flipped(model, changes)
    found += [(n, f.shape[::-1] if n in flipped else f.shape) for n, f in changes.factors.items()]
    if wrong := [(name, shape) for name, shape in found if shape != shapes[name]]:
        name, shape = wrong[0]
        message = f"the adapter is for a `{name}` of {list(shape)}, and the model's is"
        more = (f"{len(wrong) - 1} more differ",) if wrong[1:] else ()
        raise AttncError(Diagnostic(f"{message} {list(shapes[name])}", None, OTHER_BASE, more))


def _other_base(source: Checkpoint, model: Model) -> Iterator[Diagnostic]:
    """Shapes cannot tell a base from its instruction-tuned twin, but hub ids can."""
    base, own = peft.base_of(locate(source))[0], model.checkpoint
    if base and own and base.count("/") == 1 and base[0] != "." and not local_folder(own):
        same = base.rpartition("/")[2].lower() == own.location.rpartition("/")[2].lower()
        if not same and not Path(base).exists():
            message = f"`{source.location}` was trained on `{base}`, not on `{own.location}`"
            yield warning(message, source.span, f"if those differ, pass `--weights {base}`")
