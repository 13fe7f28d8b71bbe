"""Values that many layers use: built once, and only in the steps that need them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from attnc.emission.graph import Builder, Element, Graph, Operand, Value

_P = ParamSpec("_P")
_T = TypeVar("_T")

# A condition, a name for the branch, and what builds its result. The last has no condition.
Case = tuple[Value | None, str, Callable[[], Value]]


class Shared:
    """A part of the graph that layers share. Its `@once` methods build under `path`, in `home`."""

    def __init__(self, b: Builder, path: str, home: Graph | None = None) -> None:
        self.b = b
        self.home = home
        self.path = path
        self.built: dict[Hashable, Any] = {}


_Owner = TypeVar("_Owner", bound=Shared)


def once(method: Callable[Concatenate[_Owner, _P], _T]) -> Callable[Concatenate[_Owner, _P], _T]:
    """Build on first use, whichever branch asks, and reuse the result."""

    @functools.wraps(method)
    def wrapper(self: _Owner, /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        key = (method, args, tuple(kwargs.items()))
        if key not in self.built:
            with self.b.at_top(f"{self.path}/{method.__name__.lstrip('_')}", self.home):
                self.built[key] = method(self, *args, **kwargs)
        return cast(_T, self.built[key])

    return wrapper


def first_case(b: Builder, cases: Sequence[Case]) -> Value:
    """The result of the first case whose condition holds, as a chain of Ifs."""
    (condition, name, build), rest = cases[0], cases[1:]
    if not rest:
        return build()
    then = b.body(name, lambda: [build()])
    otherwise = b.body(rest[0][1] if len(rest) == 1 else "else", lambda: [first_case(b, rest)])
    return b("If", condition, then_branch=then, else_branch=otherwise)


def only_if(
    b: Builder,
    condition: Value,
    build: Callable[[], Sequence[tuple[Value, Element]]],
    *,
    empty: bool = False,
) -> list[Value]:
    """Values that are computed when the condition holds, and are placeholders otherwise."""
    elements: list[Element] = []

    def needed() -> list[Value]:
        results = build()
        elements.extend(element for _, element in results)
        return [value if empty else b("Identity", value) for value, _ in results]

    def placeholder(element: Element) -> Value:
        return nothing(b, element) if empty else b("Identity", b.const([0], element))

    then = b.body("needed", needed)
    otherwise = b.body("unused", lambda: [placeholder(e) for e in elements])
    return b.several("If", len(elements), condition, then_branch=then, else_branch=otherwise)


def nothing(b: Builder, element: Element) -> Value:
    """A tensor with no elements, which costs no launch."""
    return b("Concat", b.const([], element), axis=0)


def counting(b: Builder, start: Value | int, stop: Value) -> Value:
    """The numbers from `start` up to `stop`, which are tensors of one element."""
    first = start if isinstance(start, int) else b("Squeeze", start)
    return b("Range", first, b("Squeeze", stop), 1)


def require_zero(b: Builder, violation: Operand, message: str) -> Value:
    """Zeros, or else an index error from a node whose name is the message.

    ONNX has no assertion. The caller adds the result to a value that the step cannot do without.
    """
    with b.scope("/check"):
        return b("Gather", [0], violation, name=message.replace(" ", "_"))
