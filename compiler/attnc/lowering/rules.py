"""A lowering rule: a named rewrite, applied where a backend lists it and nothing is against it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Generic, Literal, Protocol, TypeVar

from attnc.planning.decisions import Decision, Obstacle, decide, lacks
from attnc.planning.request import Request

Phase = Literal["prefill", "decode"]


class Lowered(Protocol):
    """A frozen dataclass that rules rewrite: a group's plan, or the model's program."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    @property
    def decisions(self) -> tuple[Decision, ...]: ...

    @property
    def relies_on(self) -> tuple[str, ...]: ...


T = TypeVar("T", bound=Lowered)


@dataclass(frozen=True)
class Rule(Generic[T]):
    """Where `match` holds, the rule leaves a decision, which `--without NAME` can switch off.

    It is off if one of its `obstacles` applies or the target lacks a capability that it `requires`.
    `phase` is the kind of step that it changes: one token, several, or with None both.
    """

    name: str
    benefit: str
    rewrite: Callable[[Request, T], T]
    phase: Phase | None = None
    match: Callable[[T], bool] = lambda _: True
    obstacles: Callable[[Request, T], Iterable[Obstacle]] = lambda request, _: ()
    requires: tuple[str, ...] = ()

    def apply(self, request: Request, subject: T) -> T:
        if not self.match(subject):
            return subject
        against = *self.obstacles(request, subject), *lacks(request, *self.requires)
        decision = decide(request, self.name, self.benefit, *against)
        if decision.on:
            subject = self.rewrite(request, subject)
            subject = replace(subject, relies_on=(*subject.relies_on, *self.requires))
        return replace(subject, decisions=(*subject.decisions, decision))


def apply_rules(request: Request, rules: Sequence[Rule[T]], subject: T) -> T:
    """Apply those of the rules that the backend lists, in its order."""
    by_name = {rule.name: rule for rule in rules}
    for name in request.backend.rules:
        if name in by_name:
            subject = by_name[name].apply(request, subject)
    return subject
