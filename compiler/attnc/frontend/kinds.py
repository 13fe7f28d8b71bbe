"""What a field or an argument accepts, and the message when it gets something else."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from attnc import limits
from attnc.diagnostics import Span, error
from attnc.frontend.values import (
    Builtin,
    Closure,
    Function,
    Mask,
    Term,
    Value,
    describe,
    is_number,
    is_whole,
)
from attnc.ir.model import Ignored
from attnc.ir.program import Tensor, Weight

T = TypeVar("T")
LARGEST_F32 = 3.4e38
SMALLEST_F32 = 1.2e-38


class Given(NamedTuple):
    """A value, and where it was written."""

    value: Value
    span: Span


class _Mismatch(Exception):
    """Carries the value, or the item of a list, that is not of the kind wanted."""


@dataclass(frozen=True)
class Kind(Generic[T]):
    wanted: str
    convert: Callable[[Value], T]

    def take(self, given: Given, what: str) -> T:
        try:
            return self.convert(given.value)
        except _Mismatch as mismatch:
            (bad,) = mismatch.args
            found = describe(bad) if bad is given.value else f"a list with {describe(bad)}"
            message = f"{what} must be {self.wanted}, not {found}"
            raise error(message, given.span, _hint(bad, self.wanted)) from None


def kind(wanted: str, accepts: Callable[[Any], bool]) -> Kind[Any]:
    def convert(value: Value) -> Value:
        if not accepts(value):
            raise _Mismatch(value)
        return value

    return Kind(wanted, convert)


def instance(wanted: str, of: type[T]) -> Kind[T]:
    return kind(wanted, lambda value: isinstance(value, of))


def whole(least: int, most: int = limits.COUNT - 1) -> Kind[int]:
    bounds = "2**31 - 1" if most == limits.COUNT - 1 else most
    wanted = f"a whole number from {least} to {bounds}"
    return kind(wanted, lambda value: is_whole(value) and least <= value <= most)


def optional(inner: Kind[T]) -> Kind[T | None]:
    return Kind(inner.wanted, lambda value: None if value is None else inner.convert(value))


def list_of(wanted: str, item: Kind[T]) -> Kind[tuple[T, ...]]:
    return Kind(wanted, lambda value: tuple(map(item.convert, LIST.convert(value))))


def is_place(value: Value) -> bool:
    return isinstance(value, str) and value != "" and "\0" not in value


def _pair(value: Value) -> tuple[str, str]:
    if not (isinstance(value, tuple) and len(value) == 2):
        raise _Mismatch(value)
    return TEXT.convert(value[0]), TEXT.convert(value[1])


def _ignored(value: Value) -> Ignored:
    return Ignored(value) if isinstance(value, str) else Ignored(*_pair(value))


def _hint(value: Value, wanted: str) -> str | None:
    if isinstance(value, float) and value.is_integer() and "whole" in wanted:
        return "`/` gives a fraction; `//` and `floor` give whole numbers"
    if isinstance(value, Closure | Builtin) and "function" not in wanted:
        return f"call it with its arguments: `{value.name}(...)`"
    if isinstance(value, Term) and "mask" in wanted:
        return "compare it with something, as in `q - k < 1024`"
    if isinstance(value, Mask) and wanted == FLAG.wanted:
        return "this is decided at compile time; use `select(mask, a, b)`, `and` or `or`"
    if isinstance(value, Mask) and "bias" in wanted:
        return "`select(mask, a, b)` turns a mask into numbers"
    return None


FLAG = instance("true or false", bool)
TEXT = instance("a text", str)
PLACE: Kind[str] = kind("a folder or a hub id", is_place)
LIST: Kind[tuple[Value, ...]] = instance("a list", tuple)
FUNCTION: Kind[Function] = kind("a function", lambda value: isinstance(value, Function))
NUMBER: Kind[float] = kind("a number", is_number)
F32: Kind[float] = kind(
    "a number that fits f32", lambda value: is_number(value) and abs(value) < LARGEST_F32
)
POSITIVE: Kind[float] = kind(
    "a positive number that fits f32",
    lambda value: is_number(value) and SMALLEST_F32 < value < LARGEST_F32,
)
WHOLE: Kind[int] = kind("a whole number", is_whole)
COUNT = whole(1)
INDEX = whole(0)
TOKENS = list_of("a list of token ids", INDEX)
TENSOR: Kind[Tensor] = kind(
    "a tensor", lambda v: isinstance(v, Tensor) and v.width > 0 and v.has_rows
)
INDICES: Kind[Tensor] = kind(
    "indices, such as the tokens", lambda v: isinstance(v, Tensor) and v.width == 0
)
WEIGHT = instance("a weight", Weight)
PAIR = Kind("two texts", _pair)
RENAMES = list_of("a list of [prefix there, prefix here] pairs", PAIR)
IGNORED = list_of("a list of patterns or [pattern, note] pairs", Kind("a pattern", _ignored))


@dataclass(frozen=True)
class Arguments:
    """A call's arguments by name, defaults included."""

    given: Mapping[str, Given]

    def get(self, name: str, wanted: Kind[T]) -> T:
        return wanted.take(self.given[name], f"`{name}`")

    def at(self, name: str) -> Span:
        return self.given[name].span
