"""The canonical form of the IR, and its digest. Locks keep digests, so neither may ever change.

A value is written as its kind's name and its fields. No Python name enters it:

- A class that `_KINDS` lists takes its name from there, and labels for its first fields, in order.
  `-` marks a field that is left out, such as a name that no number depends on.
- Any other class states its name in one line: `digest_name = "convolution"`.
- Any further field is labelled by its place, and left out while it has its default. So a new field
  goes last, with a default that means the old behaviour. It is always left out if it is a span or
  has `compare=False`.

Any other change to these rules is a new `FORM`, and the old one stays for the locks that use it.
"""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from attnc.diagnostics import Span
from attnc.ir import attention, masks, model, program

FORM = 1

_KINDS: Mapping[type, str] = {
    attention.Rotation: "Rotation frequencies scale interleaved limit",
    attention.Group: "Group - heads kv_heads head_dim scale softcap rope mask bias scores - -",
    attention.Layer: "Layer index group lender",
    masks.Variable: "Variable name",
    masks.Number: "Number value",
    masks.Arithmetic: "Arithmetic operator left right",
    masks.PerHead: "PerHead values",
    masks.Select: "Select condition then otherwise",
    masks.Truth: "Truth value",
    masks.Compare: "Compare operator left right",
    masks.Logic: "Logic operator left right",
    masks.Not: "Not operand",
    masks.Runs: "Runs tokens",
    masks.Prefix: "Prefix length",
    masks.SameBlock: "SameBlock blocks",
    model.Encoder: "Encoder token input_width program processor",
    model.Media: "Media genai_type image audio",
    model.Checkpoint: "Checkpoint location revision - -",
    model.Model: "Model - - - - - - - - -",
    program.Weight: "Weight name shape - -",
    program.Input: "Input name",
    program.Lookup: "Lookup table",
    program.Linear: "Linear weight bias transposed",
    program.Norm: "Norm kind weight bias eps per offset",
    program.Activation: "Activation name",
    program.Elementwise: "Elementwise operator",
    program.Constant: "Constant value",
    program.Slice: "Slice start",
    program.Attend: "Attend layer",
    program.WithMedia: "WithMedia",
    program.Tensor: "Tensor op inputs width - wide",
    program.Program: "Program tensors",
}


def mathematics(of: model.Model) -> str:
    """A digest of every operation, constant, mask and weight name, however the spec wrote them."""
    digest = Digester(_KINDS)
    for each in of.programs:
        for tensor in each.tensors:  # inputs first, which keeps the recursion shallow
            digest(tensor)
    # Patterns came after locks, and the stdlib's only let a model read more checkpoints.
    prefixes = [rename for rename in of.renames if not rename[0].startswith("*")]
    first = map(digest, (of.decoder, of.media, prefixes, of.stop_tokens))
    return _hashed([*first, *digest.fields(of)])


class Digester:
    """Digests values by the rules above, with `kinds` in the part of `_KINDS`."""

    def __init__(self, kinds: Mapping[type, str]) -> None:
        self._kinds = {kind: text.split() for kind, text in kinds.items()}
        self._known: dict[int, tuple[object, str]] = {}  # holds the value, so its id stays its own

    def __call__(self, value: object) -> str:
        if isinstance(value, float):
            return f"{value:.9g}f"  # the last bits of a power differ between platforms
        if value is None or isinstance(value, int | str):
            return repr(value)
        if isinstance(value, list | tuple):
            return _hashed(map(self, value))
        if isinstance(value, Mapping):
            return self(sorted(value.items()))
        if isinstance(value, frozenset):
            return _hashed(sorted(map(self, value)))
        if id(value) not in self._known:
            name = self._declaration(value)[0]
            self._known[id(value)] = value, _hashed([name, *self.fields(value)])
        return self._known[id(value)][1]

    def fields(self, value: Any) -> Iterator[str]:
        labels = self._declaration(value)[1:]
        for place, field in enumerate(dataclasses.fields(value)):
            item = getattr(value, field.name)
            if place < len(labels):
                if labels[place] != "-":
                    yield f"{labels[place]}={self(item)}"
            elif field.compare and not isinstance(item, Span) and not self._is_default(field, item):
                yield f"{place}={self(item)}"

    def _declaration(self, value: object) -> list[str]:
        kind = type(value)
        if kind in self._kinds:
            return self._kinds[kind]
        if "digest_name" not in vars(kind):
            raise TypeError(f"{kind.__name__} has no canonical form: see {__name__}")
        return [vars(kind)["digest_name"]]

    def _is_default(self, field: dataclasses.Field[Any], item: object) -> bool:
        factory = field.default_factory
        default = field.default if factory is dataclasses.MISSING else factory()
        return bool(item == default)


def _hashed(parts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(parts).encode(errors="replace")).hexdigest()[:16]
