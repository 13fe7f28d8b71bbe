"""Values that many layers use: built once, and only in the steps that need them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from attnc.emission.graph import Builder, Element, Graph, Operand, Value

_P = ParamSpec("_P")
_T = TypeVar("_T")

# A condition, a name for the branch, and what builds its results. The last has no condition.
Case = tuple[Value | None, str, Callable[[], Sequence[Value]]]


class Shared:
    """Nodes that layers share. `@once` methods build under `path`, where the object was made."""

    def __init__(self, b: Builder, path: str, graph: Graph | None = None) -> None:
        self.b = b
        self.graph = graph or b.current
        self.path = path
        self.built: dict[Hashable, Any] = {}


_Owner = TypeVar("_Owner", bound=Shared)


def once(method: Callable[Concatenate[_Owner, _P], _T]) -> Callable[Concatenate[_Owner, _P], _T]:
    """Build on first use, whichever branch asks, and reuse the result."""

    @functools.wraps(method)
    def wrapper(self: _Owner, /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        key = (method, args, tuple(kwargs.items()))
        if key not in self.built:
            with self.b.at_top(f"{self.path}/{method.__name__.lstrip('_')}", self.graph):
                self.built[key] = method(self, *args, **kwargs)
        return cast(_T, self.built[key])

    return wrapper


def first_case(b: Builder, cases: Sequence[Case]) -> Sequence[Value]:
    """The results of the first case whose condition holds, as a chain of Ifs."""
    (condition, name, build), rest = cases[0], cases[1:]
    if not rest:
        return build()
    then = b.body(name, build)
    otherwise = b.body(rest[0][1] if len(rest) == 1 else "else", lambda: first_case(b, rest))
    return b.several("If", len(then.outputs), condition, then_branch=then, else_branch=otherwise)


def only_if(
    b: Builder, condition: Value | None, build: Callable[[], Mapping[str, tuple[Value, Element]]]
) -> dict[str, Value]:
    """Named values that are computed when the condition holds, and are empty otherwise."""
    named: dict[str, tuple[Value, Element]] = {}

    def needed() -> list[Value]:
        named.update(build())
        return [value for value, _ in named.values()]

    def unused() -> list[Value]:
        return [nothing(b, element) for _, element in named.values()]

    cases: list[Case] = [(condition, "needed", needed), (None, "unused", unused)]
    values = first_case(b, cases if condition else cases[:1])
    return dict(zip(named, values, strict=True))


def nothing(b: Builder, element: Element) -> Value:
    """A tensor with no elements, which costs no launch."""
    return b("Concat", b.const([], element), axis=0)


def after(b: Builder, rows: Value, width: int, caches: Sequence[Value]) -> Value:
    """`rows` as [batch, size, width], by way of the caches' shapes, which costs no launch.

    ORT runs a node that only an output needs as late as it can, and never frees a result that
    nothing reads. Either would keep one tensor of each layer until the program ends.
    """
    batch = b("Min", *(b("Shape", cache, end=1) for cache in caches))
    return b.several("Reshape", 1, rows, b("Concat", batch, [-1, width], axis=0))[0]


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
