"""A parsed chat template as text again, in a layout that Jinja and genai's engine read alike.

Each tag stands on a line of its own and strips the white space before it, and plain text becomes a
string. The two parsers rank `~`, filters and tests differently, so those get more parentheses.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from jinja2 import nodes

_LONGEST_EXPRESSION = 1 << 20
_ESCAPES = str.maketrans({"\\": "\\\\", "'": "\\'", "\n": "\\n", "\r": "\\r", "\t": "\\t"})
_COMPARISONS = {"eq": "==", "ne": "!=", "gt": ">", "gteq": ">=", "lt": "<", "lteq": "<="}
_COMPARISONS |= {"in": "in", "notin": "not in"}


class Rank(IntEnum):
    """How tightly an expression binds."""

    LOOSE = 0
    OR = 1
    AND = 2
    NOT = 3
    COMPARISON = 4
    SUM = 5
    PRODUCT = 6
    FILTER = 7
    PRIMARY = 8


class Code(NamedTuple):
    text: str
    rank: Rank = Rank.PRIMARY


class UnprintableError(Exception):
    """A kind of tag or expression that genai's engine cannot parse."""


def quoted(text: str) -> str:
    return f"'{text.translate(_ESCAPES)}'"


def block(opening: str, body: Iterable[str], closing: str | None = None) -> Iterator[str]:
    yield tag(opening)
    yield from (f"  {line}" for line in body)
    if closing:
        yield tag(closing)


def tag(text: str) -> str:
    return f"{{%- {text} %}}"


class Printer:
    def lines(self, body: Iterable[nodes.Node]) -> Iterator[str]:
        for node in body:
            yield from self.statement(node)

    def statement(self, node: nodes.Node) -> Iterator[str]:
        match node:
            case nodes.Output():
                yield from (f"{{{{- {self.text(part)} }}}}" for part in node.nodes)
            case nodes.If():
                for index, arm in enumerate([node, *node.elif_]):
                    opening = f"{'elif' if index else 'if'} {self.text(arm.test, Rank.OR)}"
                    yield from block(opening, self.lines(arm.body))
                yield from self._ending(node.else_, "endif")
            case nodes.For(recursive=False):
                yield from self.loop(node, self.lines(node.body))
            case nodes.Assign():
                yield tag(f"set {self._target(node.target)} = {self.text(node.node)}")
            case nodes.AssignBlock(filter=None, target=nodes.Name(name=name)):
                yield from block(f"set {name}", self.lines(node.body), "endset")
            case nodes.Macro():
                yield from self.macro(node, [p.name for p in node.args], self.lines(node.body))
            case nodes.Scope():
                yield from block("generation", self.lines(node.body), "endgeneration")
            case nodes.Break() | nodes.Continue():
                yield tag(type(node).__name__.lower())
            case _:
                raise UnprintableError(f"the tag on line {node.lineno}")

    def loop(self, node: nodes.For, body: Iterable[str]) -> Iterator[str]:
        condition = f" if {self.text(node.test)}" if node.test else ""
        items = self.text(node.iter, Rank.SUM)
        yield from block(f"for {self._target(node.target)} in {items}{condition}", body)
        yield from self._ending(node.else_, "endfor")

    def macro(self, node: nodes.Macro, names: Sequence[str], body: Iterable[str]) -> Iterator[str]:
        defaults = [f"={self.text(default)}" for default in node.defaults]
        endings = [""] * (len(names) - len(defaults)) + defaults
        parameters = ", ".join(name + end for name, end in zip(names, endings, strict=True))
        return block(f"macro {node.name}({parameters})", body, "endmacro")

    def text(self, node: nodes.Node, least: Rank = Rank.LOOSE) -> str:
        """The expression, in parentheses unless it binds at least as tightly as `least`."""
        text, rank = self.expression(node)
        if len(text) > _LONGEST_EXPRESSION:
            raise UnprintableError(f"the long expression on line {node.lineno}")
        return text if rank >= least else f"({text})"

    def primary(self, node: nodes.Node) -> str:
        return self.text(node, Rank.PRIMARY)

    def expression(self, node: nodes.Node) -> Code:
        match node:
            case nodes.Const(value=str(text)) | nodes.TemplateData(data=text):
                return Code(quoted(text))
            case nodes.Const():
                return Code(repr(node.value))
            case nodes.Name():
                return Code(node.name)
            case nodes.Tuple(items=[_, _, *_]):
                return Code(f"({', '.join(map(self.text, node.items))})")
            case nodes.List() | nodes.Tuple():
                return Code(f"[{', '.join(map(self.text, node.items))}]")
            case nodes.Dict():
                pairs = (f"{self.text(pair.key)}: {self.text(pair.value)}" for pair in node.items)
                return Code(f"{{{', '.join(pairs)}}}")
            case nodes.Getattr():
                return Code(f"{self.subject(node.node)}.{node.attr}")
            case nodes.Getitem():
                return Code(f"{self.subject(node.node)}[{self.text(node.arg)}]")
            case nodes.Slice():
                parts = [node.start, node.stop, *filter(None, [node.step])]
                return Code(":".join(self.text(part) if part else "" for part in parts))
            case nodes.Call():
                return Code(f"{self.primary(node.node)}({self.arguments(node)})")
            case nodes.Filter(node=nodes.Node() as subject):
                arguments = self.arguments(node)
                call = f"{node.name}({arguments})" if arguments else node.name
                return Code(f"{self.text(subject, Rank.FILTER)} | {call}", Rank.FILTER)
        return self._operation(node)

    def arguments(self, node: nodes.Call | nodes.Filter | nodes.Test) -> str:
        named = [f"{pair.key}={self.text(pair.value)}" for pair in node.kwargs]
        stars = (("*", node.dyn_args), ("**", node.dyn_kwargs))
        spread = [mark + self.primary(value) for mark, value in stars if value]
        return ", ".join([*map(self.text, node.args), *named, *spread])

    def _operation(self, node: nodes.Node) -> Code:
        match node:
            case nodes.Test():
                arguments = self.arguments(node)
                test = f"{node.name}({arguments})" if arguments else node.name
                return Code(f"{self.text(node.node, Rank.FILTER)} is {test}", Rank.COMPARISON)
            case nodes.Compare(ops=[operand]):
                left, right = self.text(node.expr, Rank.SUM), self.text(operand.expr, Rank.SUM)
                return Code(f"{left} {_COMPARISONS[operand.op]} {right}", Rank.COMPARISON)
            case nodes.CondExpr():
                chosen = f"{self.text(node.expr1, Rank.SUM)} if {self.text(node.test, Rank.OR)}"
                other = f" else {self.text(node.expr2)}" if node.expr2 else ""
                return Code(chosen + other, Rank.LOOSE)
            case nodes.Concat():
                return Code(" ~ ".join(self.text(n, Rank.FILTER) for n in node.nodes), Rank.LOOSE)
            case nodes.Not():
                return Code(f"not {self.text(node.node, Rank.NOT)}", Rank.NOT)
            case nodes.UnaryExpr():
                return Code(f"{node.operator}{self.primary(node.node)}", Rank.PRODUCT)
            case nodes.Or():
                return self._binary(node, Rank.OR, Rank.OR, Rank.AND)
            case nodes.And():
                return self._binary(node, Rank.AND, Rank.AND, Rank.NOT)
            case nodes.Add() | nodes.Sub():
                return self._binary(node, Rank.SUM, Rank.SUM, Rank.PRODUCT)
            case nodes.BinExpr():
                return self._binary(node, Rank.PRODUCT, Rank.PRIMARY, Rank.PRIMARY)
        raise UnprintableError(f"the expression on line {node.lineno}")

    def _binary(self, node: nodes.BinExpr, rank: Rank, left: Rank, right: Rank) -> Code:
        sides = self.text(node.left, left), node.operator, self.text(node.right, right)
        return Code(" ".join(sides), rank)

    def subject(self, node: nodes.Node) -> str:
        """genai's parser takes nothing after a function's arguments."""
        text = self.primary(node)
        return f"({text})" if text.endswith(")") and text.partition("(")[0].isidentifier() else text

    def _target(self, node: Any) -> str:
        if isinstance(node, nodes.NSRef):
            return f"{node.name}.{node.attr}"
        names = node.items if isinstance(node, nodes.Tuple) else [node]
        plain = [name.name for name in names if isinstance(name, nodes.Name)]
        if len(plain) < len(names):
            raise UnprintableError(f"the nested names on line {node.lineno}")
        return ", ".join(plain)

    def _ending(self, otherwise: Sequence[nodes.Node], closing: str) -> Iterator[str]:
        if otherwise:
            yield from block("else", self.lines(otherwise))
        yield tag(closing)
