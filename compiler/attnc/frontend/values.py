"""What an expression can evaluate to, besides Python's own numbers, texts, tuples and None."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeGuard

from attnc.frontend.modules import File
from attnc.ir import masks, patches
from attnc.ir.attention import Group, Layer, PlainLayer, Rotation
from attnc.ir.model import Encoder, Ignored, Media
from attnc.ir.program import Tensor, Weight
from attnc.syntax import tree

Value = object


@dataclass(frozen=True, eq=False, slots=True)
class Scope:
    """A chain of local names, innermost first. Any other name is found at the top of `file`."""

    file: File
    name: str | None = None
    value: Value = field(default=None, repr=False)
    outer: Scope | None = field(default=None, repr=False)

    def with_name(self, name: str, value: Value) -> Scope:
        return Scope(self.file, name, value, self)


@dataclass(frozen=True)
class Context:
    """What `within` and `in_f32` set. It follows calls, unlike a `Scope`."""

    prefix: str = ""
    in_f32: bool = False

    def qualify(self, name: str) -> str:
        return ".".join(filter(None, (self.prefix, name)))


@dataclass(frozen=True, eq=False)
class Closure:
    """`keyword` is `mask` or `bias` if the result must be one."""

    name: str
    keyword: str
    node: tree.Function
    scope: Scope = field(repr=False)


@dataclass(frozen=True, eq=False)
class Builtin:
    """`parameters` of None takes any named arguments."""

    name: str
    parameters: tuple[str, ...] | None
    defaults: Mapping[str, Value]
    run: Callable[[Any], Value]  # takes a `calls.Call`


@dataclass(frozen=True, eq=False)
class Mask:
    """`size` counts a shared part each time that it is used, as later stages walk it."""

    node: masks.Predicate
    size: int = 1
    depth: int = 1


@dataclass(frozen=True, eq=False)
class Term:
    """Arithmetic on positions. As the `bias` of a group it is added to the scores."""

    node: masks.Term
    whole: bool = True
    size: int = 1
    depth: int = 1


@dataclass(frozen=True, eq=False)
class Record:
    members: Mapping[str, Value]


@dataclass(frozen=True)
class Borrow:
    group: Group


@dataclass(frozen=True, eq=False)
class Decoder:
    forward: Function
    context: Context = Context()
    ignored: tuple[Ignored, ...] = ()
    renames: tuple[tuple[str, str], ...] = ()
    no_f16: str | None = None


@dataclass(frozen=True, eq=False)
class Medium:
    """An encoder, and whether it is for an `image` or for `audio`."""

    kind: str
    encoder: Encoder


Function = Closure | Builtin

_DESCRIPTIONS: Mapping[type, str] = {
    tuple: "a list",
    Closure: "a function",
    Builtin: "a function",
    Mask: "a mask",
    Term: "an expression of positions",
    Record: "a record",
    Borrow: "a borrowing layer",
    Decoder: "a decoder",
    Media: "media",
    Group: "an attention group",
    Layer: "a layer",
    PlainLayer: "a layer that does not attend",
    Rotation: "a rotation",
    Weight: "a weight",
    patches.PatchList: "an encoder's inputs",
    patches.PatchGrid: "an encoder's inputs",
    patches.WholeImages: "an encoder's inputs",
    masks.Runs: "blocks",
    masks.Prefix: "blocks",
}


def is_number(value: Value) -> TypeGuard[int | float]:
    return isinstance(value, int | float) and not isinstance(value, bool)


def is_whole(value: Value) -> TypeGuard[int]:
    return isinstance(value, int) and not isinstance(value, bool)


def describe(value: Value) -> str:
    """How a message refers to a value."""
    match value:
        case None | bool():
            return f"`{str(value).lower()}`"
        case int() | float():
            return f"the number {value}"
        case str():
            return f'the text "{value[:60]}"'
        case ():
            return "an empty list"
        case Tensor(has_rows=False):
            return "a function of a weight"
        case Tensor(width=width):
            return f"a tensor of width {width}" if width else "indices"
        case Medium(kind):
            return f"an {kind} encoder"
    return _DESCRIPTIONS[type(value)]
