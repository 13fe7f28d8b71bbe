"""Matching arguments to parameters, and the registry's view of a built-in function."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from attnc.diagnostics import AttncError, Span, did_you_mean, error
from attnc.frontend.kinds import Arguments
from attnc.frontend.trace import Trace
from attnc.frontend.values import Builtin, Context, Function, Value
from attnc.ir.program import Op, Tensor
from attnc.syntax import tree

Run = Callable[["Call"], Value]


class Evaluation(Protocol):
    """All that a built-in may ask of the evaluator, which documents each member."""

    shrink: bool
    context: Context
    trace: Trace | None
    origin: Span | None

    def spend(self, steps: int, span: Span) -> None: ...

    def make_room(self, items: int, span: Span) -> None: ...

    def text(self, text: str, span: Span) -> str: ...

    def apply(self, function: Function, arguments: Sequence[Value], span: Span) -> Value: ...

    def supports(self, capability: str, span: Span) -> bool: ...

    def tensor(self, op: Op, inputs: tuple[Tensor, ...], width: int, span: Span) -> Tensor: ...

    def input(self, name: Any, width: int, span: Span) -> Tensor: ...

    def inside(self, context: Context) -> AbstractContextManager[None]: ...

    def tracing(self, trace: Trace) -> AbstractContextManager[Trace]: ...


@dataclass(frozen=True)
class Call(Arguments):
    """What a built-in function receives."""

    name: str
    span: Span
    evaluator: Evaluation


class Library(dict[str, Value]):
    """Built-in names, and a decorator that adds a function under its Python name."""

    def function(self, *required: str, **defaults: Value) -> Callable[[Run], Run]:
        def add(run: Run) -> Run:
            name = run.__name__.rstrip("_")
            self[name] = Builtin(name, (*required, *defaults), defaults, run)
            return run

        return add


@dataclass(frozen=True)
class Signature:
    """`parameters` of None takes any named arguments."""

    name: str
    parameters: Sequence[str] | None
    optional: Collection[str]

    @classmethod
    def of(cls, name: str, function: Builtin | tree.Function) -> Signature:
        if isinstance(function, Builtin):
            return cls(name, function.parameters, function.defaults)
        optional = {p.name.text for p in function.parameters if p.default}
        return cls(name, [p.name.text for p in function.parameters], optional)

    def __str__(self) -> str:
        return f"{self.name}({', '.join(self.parameters or ())})"

    def bind(self, names: Sequence[tree.Name | None], span: Span) -> list[str]:
        """The parameter of each argument. An argument given by position has None for a name."""
        bound: dict[str, None] = {}
        known = None if self.parameters is None else set(self.parameters)
        for index, name in enumerate(names):
            if name is None:
                if (parameter := self._by_position(index, names, span)) in bound:
                    raise AttncError  # two parameters share a name, which is reported there
                bound[parameter] = None
            elif name.text in bound:
                raise error(f"`{name.text}` is given twice", name.span)
            elif known is None or name.text in known:
                bound[name.text] = None
            else:
                hint = did_you_mean(name.text, known) or f"it is `{self}`"
                raise error(f"`{self.name}` has no parameter `{name.text}`", name.span, hint)
        missing = [p for p in self.parameters or () if p not in bound and p not in self.optional]
        if missing:
            listed = ", ".join(f"`{name}`" for name in missing)
            raise error(f"this call of `{self.name}` lacks {listed}", span, f"it is `{self}`")
        return list(bound)

    def _by_position(self, index: int, names: Sequence[tree.Name | None], span: Span) -> str:
        if self.parameters is None:
            raise error(f"every argument of `{self.name}` needs a name", span)
        if index and (named := names[index - 1]):
            hint = "give the arguments that have no name first"
            raise error(f"an argument without a name follows `{named.text}`", named.span, hint)
        if index >= len(self.parameters):
            message = f"`{self.name}` gets {len(names)} arguments but takes {len(self.parameters)}"
            raise error(message, span, f"it is `{self}`")
        return self.parameters[index]
