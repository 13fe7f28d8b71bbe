"""Short digests of what a spec says and of what it computes, blind to layout and comments."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Iterable, Mapping

from attnc.diagnostics import Span
from attnc.frontend.modules import File
from attnc.ir.attention import Group
from attnc.ir.model import Model
from attnc.ir.program import Tensor

# Labels, which a user may change without changing a number.
_UNCOUNTED = {(Group, "name"), (Group, "spans"), (Tensor, "path")}


def wording(files: Iterable[File]) -> str:
    """Of the user's own files. The stdlib is left out, since it changes with attnc."""
    return _Digester()([file.module for file in files if not file.in_stdlib])


def mathematics(model: Model) -> str:
    """Of every operation, constant, mask and weight name, however the spec arrived at them."""
    digest = _Digester()
    for program in model.programs:
        for tensor in program.tensors:  # inputs first, which keeps the recursion shallow
            digest(tensor)
    return digest([model.decoder, model.media, model.renames, model.stop_tokens])


class _Digester:
    def __init__(self) -> None:
        self._known: dict[int, str] = {}

    def __call__(self, value: object) -> str:
        if isinstance(value, float):
            return f"{value:.9g}f"  # the last bits of a power differ between platforms
        if isinstance(value, list | tuple):
            return _hashed(map(self, value))
        if isinstance(value, Mapping):
            return self(sorted(value.items()))
        if not dataclasses.is_dataclass(value):
            return repr(value)
        if id(value) not in self._known:
            parts = (
                f"{name}={self(item)}"
                for name, item in vars(value).items()
                if not isinstance(item, Span) and (type(value), name) not in _UNCOUNTED
            )
            self._known[id(value)] = _hashed([type(value).__name__, *parts])
        return self._known[id(value)]


def _hashed(parts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(parts).encode(errors="replace")).hexdigest()[:16]
