"""What the plain driver and stock genai have in common."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from attnc import manifest
from attnc.backends.registry import BACKENDS, HOST
from attnc.diagnostics import error
from attnc.options import PROVIDERS, Provider, choose, token_count
from attnc.runtime.libraries import install_hint, is_available, onnxruntime, preload_problems

Array = NDArray[Any]
Floats = NDArray[np.float32]
Rows = Sequence[Sequence[int]]
MediaInputs = Mapping[str, Array]


class Session(Protocol):
    """A model and the cache of one batch of sequences. `Driver` documents the methods."""

    @property
    def lengths(self) -> tuple[int, ...]: ...

    def step(self, rows: Rows, media: MediaInputs | None = None) -> Floats: ...

    def output(self, name: str) -> Floats: ...

    def rewind(self, length: int) -> None: ...

    def reset(self, batch: int | None = None) -> None: ...


def whole_number(what: str, value: Any, least: int | None = None) -> int:
    """A Python or NumPy integer as an `int`."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise error(f"`{what}` must be a whole number, not {value!r}")
    if least is not None and value < least:
        raise error(f"`{what}` is {value}, and must be {least} or more")
    return int(value)


def chosen_provider(asked: str | None, compiled_for: str) -> Provider:
    provider = choose("provider", str(asked or compiled_for), PROVIDERS)
    backend = BACKENDS[provider]
    if backend.separate_device and not is_available(provider):
        label = backend.label
        raise error(
            f"this model is to run on {label}, and ONNX Runtime finds no {label} device",
            hint=f"{install_hint(provider)}, or ask for the provider `{HOST.provider}`",
            notes=preload_problems(onnxruntime()),
        )
    return provider


def chosen_adapter(name: str, folder: Path, described: manifest.Manifest | None) -> Path:
    """The file of one of a folder's switchable adapters."""
    names = [*described.get("switchable_adapters", ())] if described else []
    if name not in names:
        hint = f"it has {', '.join(names)}" if names else "compile it with `--switchable-adapter`"
        raise error(f"{folder} has no switchable adapter `{name}`", hint=hint)
    return folder / manifest.adapter_file(name)


def chosen_length(asked: int | str | None, capacity: int) -> int:
    length = capacity if asked is None else token_count("max_length", asked)
    if length > capacity:
        raise error(
            f"max_length {length} is more than the model's capacity of {capacity}",
            hint=f"compile it with `--capacity {length}`",
        )
    return length


def require_weights(folder: Path, described: manifest.Manifest) -> None:
    if described["weights"] is None:
        raise error(
            f"{folder} holds a graph without weights", hint="compile it without `--no-weights`"
        )


def require_kernels(folder: Path, described: manifest.Manifest, provider: Provider) -> None:
    """ORT's own refusal names no cause, and on some processors comes only at the first step."""
    backend = BACKENDS[provider]
    if gaps := backend.gaps_in(described["plan"].get("relies_on", ())):
        raise error(
            f"the {backend.label} provider cannot run {folder}, since {gaps[0].reason}",
            hint=f"compile it with `--without {gaps[0].rule}`",
        )
