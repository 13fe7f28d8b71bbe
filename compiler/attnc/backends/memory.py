"""What a backend is told of a node, to say how much memory its kernel takes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol


class Sized(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def element(self) -> str: ...


class Operation(NamedTuple):
    op: str
    attributes: Mapping[str, Any]
    inputs: Sequence[Sized | None]
    outputs: int


class Scratch(NamedTuple):
    """The buffers that a kernel holds as it runs, and the bytes for `tuning` itself before that."""

    sizes: Sequence[int] = ()
    tuning: int = 0
