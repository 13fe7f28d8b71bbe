"""Reading a block's fields one by one, so that a mistake in one does not hide the rest."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from attnc.diagnostics import AttncError, Span
from attnc.frontend.blocks import keywords
from attnc.frontend.evaluator import Evaluator
from attnc.frontend.kinds import TEXT, Given, Kind
from attnc.frontend.modules import File
from attnc.frontend.values import Scope
from attnc.options import choose
from attnc.syntax import tree

T = TypeVar("T")
_Choice = TypeVar("_Choice", bound=str)


class Mistakes:
    def __init__(self) -> None:
        self.errors: list[AttncError] = []

    @contextmanager
    def gathering(self) -> Iterator[None]:
        try:
            yield
        except AttncError as mistake:
            self.errors.append(mistake)

    def stop_if_any(self) -> None:
        if self.errors:
            raise AttncError(*dict.fromkeys(d for e in self.errors for d in e.diagnostics))


class Fields(Mistakes):
    """A field that is absent, `none` or mistaken reads as None. Mistakes wait for `stop_if_any`."""

    def __init__(self, evaluator: Evaluator, file: File, block: tree.Block | None) -> None:
        super().__init__()
        self._evaluator, self._scope = evaluator, Scope(file)
        self._fields = {field.name.text: field for field in block.fields[::-1]} if block else {}
        self._required = keywords.REQUIRED.get(block.keyword, {}) if block else {}
        self.spans: dict[str, Span] = {name: f.value.span for name, f in self._fields.items()}

    def read(self, name: str, convert: Callable[[Given, str], T]) -> T | None:
        with self.gathering():
            if name in self._fields:
                given = self._evaluator.given(keywords.field_value(self._fields[name]), self._scope)
                if given.value is not None or name in self._required:
                    return convert(given, f"`{name}`")
            elif name in self._required:
                raise AttncError
        return None

    def get(self, name: str, kind: Kind[T]) -> T | None:
        return self.read(name, kind.take)

    def word(self, name: str, what: str, choices: Sequence[_Choice]) -> _Choice | None:
        return self.read(name, lambda g, field: choose(what, TEXT.take(g, field), choices, g.span))
