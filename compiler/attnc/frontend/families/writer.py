"""Writes values back as the expressions that made them, and those as a spec."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from attnc.diagnostics import error
from attnc.frontend.builtins.registry import BUILTINS
from attnc.frontend.families import text
from attnc.frontend.kinds import Given
from attnc.frontend.modules import File
from attnc.frontend.values import Borrow, Record, Value, describe

# How tightly each operator binds. Names, calls and lists bind the tightest.
_LEVELS = ("or", "and", "not", "< <= > >= == !=", "+ -", "* / // %", "sign", "**")
_BINDING = {operator: n for n, level in enumerate(_LEVELS) for operator in level.split()}
_ATOM = len(_LEVELS)


@dataclass(frozen=True, eq=False)
class Statement:
    """A block or a `let` of the spec."""

    name: str
    source: str
    uses: frozenset[Use]


# A name that an expression needs: the spec's own, or one from a file (None for a built-in).
Use = Statement | tuple[str, File | None]


@dataclass(frozen=True)
class Code:
    source: str
    uses: frozenset[Use] = frozenset()
    binding: int = _ATOM

    def within(self, binding: int) -> str:
        return self.source if self.binding >= binding else f"({self.source})"


class Writer:
    """Knows an expression for each value that the reader has made in a way that a spec can."""

    def __init__(self) -> None:
        # By identity. Each entry holds its value, so that no other can take the address.
        self._known: dict[int, tuple[Value, Code]] = {}
        self._statements: list[Statement] = []
        for name, value in BUILTINS.items():
            self.name(value, name, None)

    def knows(self, value: Value) -> bool:
        return id(value) in self._known

    def name(self, value: Value, name: str, file: File | None) -> None:
        if not _is_plain(value):
            self._learn(value, Code(name, frozenset({(name, file)})))

    def call(self, value: Value, function: Value, arguments: Mapping[str | None, Value]) -> None:
        """The argument whose name is None goes by position."""
        if _is_plain(value) or any(value is argument for argument in arguments.values()):
            return
        if parts := self._all([function, *arguments.values()]):
            written = (
                f"{name} = {part.source}" if name else part.source
                for name, part in zip(arguments, parts[1:], strict=True)
            )
            self._learn(value, Code(f"{parts[0].source}({', '.join(written)})", _uses(parts)))

    def operation(self, value: Value, operator: str, operands: Sequence[Value]) -> None:
        if isinstance(value, tuple):  # other lists read better by their items
            worth = all(map(self.knows, operands))
        else:
            worth = not _is_plain(value) or (operator == "**" and isinstance(value, float))
        if not worth or any(value is operand for operand in operands):
            return
        if parts := self._all(operands):
            binding = _BINDING["sign" if operator == "-" and len(parts) == 1 else operator]
            if len(parts) == 1:
                source = ("not " if operator == "not" else "-") + parts[0].within(binding)
            elif operator == "**":
                source = f"{parts[0].within(_ATOM)} ** {parts[1].within(binding - 1)}"
            else:
                source = f"{parts[0].within(binding)} {operator} {parts[1].within(binding + 1)}"
            self._learn(value, Code(source, _uses(parts), binding))

    def let(self, name: str, given: Given, comment: str | None) -> None:
        code = self._required(name, given)
        above = "".join(f"# {line}\n" for line in (comment or "").splitlines())
        if not _is_plain(given.value):
            self._state(
                given.value, Statement(name, f"{above}let {name} = {code.source}", code.uses)
            )

    def block(self, value: Value, keyword: str, name: str, fields: Mapping[str, Given]) -> None:
        lines, uses = self._fields(fields)
        self._state(value, Statement(name, "\n".join([f"{keyword} {name} {{", *lines, "}"]), uses))

    def spec(self, title: str, fields: Mapping[str, Given], module: Callable[[File], str]) -> str:
        """All but the target. `module` gives the name by which a file is imported."""
        lines, uses = self._fields(fields)
        statements: list[Statement] = []
        for statement in reversed(self._statements):
            if statement in uses:
                statements.insert(0, statement)
                uses |= statement.uses
        names = sorted((use for use in uses if isinstance(use, tuple)), key=lambda use: use[0])
        imports = {file for _, file in names if file}
        _check_meanings(names, [statement.name for statement in statements], imports)
        head = [*(f"# {line}" for line in title.splitlines()), "kv 1"]
        paragraphs = [[*head, *sorted(f"import {module(file)}" for file in imports)]]
        for short, some in itertools.groupby(statements, lambda s: s.source.startswith("let")):
            sources = [statement.source for statement in some]
            paragraphs += [sources] if short else [[source] for source in sources]
        return "\n\n".join(map("\n".join, [*paragraphs, ["model {", *lines, "}"]]))

    def _code(self, value: Value) -> Code | None:
        if self.knows(value):
            return self._known[id(value)][1]
        if isinstance(value, str):
            return Code(json.dumps(value, ensure_ascii=False))
        if value is None or isinstance(value, int | float):
            source = text.literal(value)
            return Code(source, binding=_BINDING["sign"] if source[0] == "-" else _ATOM)
        if isinstance(value, tuple):
            return self._list(value)
        if isinstance(value, Record) and (parts := self._all(value.members.values())) is not None:
            members = (f"{n} = {p.source}" for n, p in zip(value.members, parts, strict=True))
            return Code(f"record({', '.join(members)})", _uses(parts) | {("record", None)})
        return None

    def _list(self, items: Sequence[Value]) -> Code | None:
        borrowed = [item.group for item in items if isinstance(item, Borrow)]
        all_borrow = len(borrowed) == len(items) > 0
        if (parts := self._all(borrowed if all_borrow else items)) is None:
            return None
        sources = [part.source for part in parts]
        if len(items) < 2 or any(isinstance(item, int | float) for item in items):
            source = text.literal(sources)
        else:
            source = text.pattern(sources)
        helpers = [name for name in ("repeat", "cycle") if f"{name}(" in source]
        if all_borrow:
            source, helpers = f"[borrow(group) for group in {source}]", [*helpers, "borrow"]
        uses = _uses(parts) | {(name, None) for name in helpers}
        return Code(source, uses, _BINDING["+"] if " + " in source else _ATOM)

    def _all(self, values: Iterable[Value]) -> list[Code] | None:
        parts = []
        for value in values:
            if (code := self._code(value)) is None:
                return None
            parts.append(code)
        return parts

    def _required(self, name: str, given: Given) -> Code:
        if (code := self._code(given.value)) is None:
            message = f"`{name}` is {describe(given.value)} that cannot be written in a spec"
            hint = "make it by calling a top-level function whose name does not start with `_`"
            raise error(message, given.span, hint)
        return code

    def _fields(self, fields: Mapping[str, Given]) -> tuple[list[str], frozenset[Use]]:
        codes = {n: self._required(n, g) for n, g in fields.items() if g.value is not None}
        return [f"  {name} = {code.source}" for name, code in codes.items()], _uses(codes.values())

    def _learn(self, value: Value, code: Code) -> None:
        """The outermost call says the most, but nothing is shorter than a name."""
        known = self._known.get(id(value))
        if value != () and not (known and known[1].source.isidentifier()):
            self._known[id(value)] = value, code

    def _state(self, value: Value, statement: Statement) -> None:
        self._statements.append(statement)
        self._known[id(value)] = value, Code(statement.name, frozenset({statement}))


def _is_plain(value: Value) -> bool:
    """Python shares these between unrelated places, so their identity tells nothing."""
    return value is None or isinstance(value, int | float | str) or value == ()


def _uses(parts: Iterable[Code]) -> frozenset[Use]:
    return frozenset(use for part in parts for use in part.uses)


def _check_meanings(
    names: Sequence[tuple[str, File | None]], own: Sequence[str], imports: set[File]
) -> None:
    """Each name must mean in the spec what it meant to the reader."""
    for name, file in names:
        others = [f for f in imports if f is not file and name in f.definitions and not f.in_stdlib]
        if name in own or others:
            where = others[0].name if others else "a group or `let`"
            raise error(
                f"the spec needs `{name}`, but {where} has that name too", hint="rename that one"
            )
