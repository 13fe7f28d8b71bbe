"""Makes a tree node each time the parser completes a rule. Methods are named for the rules."""

from __future__ import annotations

import json
import math
import re
from typing import Any, TypeVar

from lark import Token

from attnc import limits
from attnc.diagnostics import Span, error
from attnc.syntax import mistakes, tree

# The tokens and nodes that a rule matched, punctuation included. A token's value is its span.
Parts = list[Any]
_Node = TypeVar("_Node", bound=tree.Node)

_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_WHOLE = re.compile(rf"({_DIGITS})([kK]?)")
_FRACTION = re.compile(rf"{_DIGITS}(\.{_DIGITS})?([eE][+-]?[0-9]+)?")
_VERSION = re.compile(r"[0-9]+\.[0-9]+\.[0-9]+")


class Builder:
    def start(self, parts: Parts) -> list[tree.Node]:
        return list(_only(tree.Node, parts))

    def version(self, parts: Parts) -> tree.Node:
        return tree.Version(_span(parts))

    def reader(self, parts: Parts) -> tree.Node:
        return tree.ReaderLabel(_span(parts))

    def import_(self, parts: Parts) -> tree.Node:
        return tree.Import(_span(parts), tuple(str(token) for token in parts[1::2]))

    def definition(self, parts: Parts) -> tree.Node:
        return tree.Definition(_span(parts), str(parts[0]), _name(parts[1]), parts[-1])

    def block(self, parts: Parts) -> tree.Node:
        *heading, fields = parts
        span = _span([parts[0], fields[-1]])
        return tree.Block(span, str(parts[0]), _name(heading[-1]), _only(tree.Field, fields))

    def fields(self, parts: Parts) -> tuple[Any, ...]:
        return tuple(parts)

    def field(self, parts: Parts) -> tree.Node:
        return tree.Field(_span(parts), _name(parts[0]), parts[2])

    def function(self, parts: Parts) -> tree.Node:
        return tree.Function(_span(parts), _only(tree.Parameter, parts), parts[-1])

    def anonymous(self, parts: Parts) -> tree.Node:
        return tree.Function(_span(parts), parts[1].parameters, parts[1].result)

    def parameter(self, parts: Parts) -> tree.Node:
        return tree.Parameter(_span(parts), _name(parts[0]), parts[2] if parts[1:] else None)

    def body(self, parts: Parts) -> tree.Node:
        return tree.Body(_span(parts), tuple(parts[1:-2:2]), parts[-2])

    def check(self, parts: Parts) -> tree.Node:
        return tree.Check(_span(parts), None, _action(parts[0]))

    def check_if(self, parts: Parts) -> tree.Node:
        return tree.Check(_span(parts), parts[1], _action(parts[3]))

    def choice(self, parts: Parts) -> tree.Node:
        return tree.Choice(_span(parts), parts[1], parts[3], parts[5])

    def binary(self, parts: Parts) -> tree.Node:
        return tree.Binary(_span(parts), str(parts[1]), parts[0], parts[2])

    def not_in(self, parts: Parts) -> tree.Node:
        return tree.Binary(_span(parts), "not in", parts[0], parts[3])

    def unary(self, parts: Parts) -> tree.Node:
        return tree.Unary(_span(parts), str(parts[0]), parts[1])

    def call(self, parts: Parts) -> tree.Node:
        return tree.Call(_span(parts), parts[0], _only(tree.Argument, parts))

    def argument(self, parts: Parts) -> tree.Node:
        return tree.Argument(_span(parts), _name(parts[0]) if parts[1:] else None, parts[-1])

    def index(self, parts: Parts) -> tree.Node:
        return tree.Index(_span(parts), parts[0], parts[2])

    def member(self, parts: Parts) -> tree.Node:
        return tree.Member(_span(parts), parts[0], _name(parts[2]))

    def number(self, parts: Parts) -> tree.Node:
        return tree.Literal(_span(parts), _number(str(parts[0]), _span(parts)))

    def text(self, parts: Parts) -> tree.Node:
        return tree.Literal(_span(parts), _text(str(parts[0]), _span(parts)))

    def name(self, parts: Parts) -> tree.Node:
        return _name(parts[0])

    def parenthesised(self, parts: Parts) -> tree.Node:
        return tree.Parenthesised(_span(parts), parts[1])

    def list_(self, parts: Parts) -> tree.Node:
        return tree.List(_span(parts), _only(tree.Node, parts))

    def comprehension(self, parts: Parts) -> tree.Node:
        condition = parts[7] if parts[7:] else None
        return tree.Comprehension(_span(parts), parts[1], _name(parts[3]), parts[5], condition)

    def within(self, parts: Parts) -> tree.Node:
        return tree.Within(_span(parts), parts[1], parts[2])

    def in_f32(self, parts: Parts) -> tree.Node:
        return tree.InF32(_span(parts), parts[1])


def _span(parts: Parts) -> Span:
    first, last = (p.value if isinstance(p, Token) else p.span for p in (parts[0], parts[-1]))
    return Span(first.source, first.start, last.end)


def _name(token: Token) -> tree.Name:
    return tree.Name(token.value, str(token))


def _only(kind: type[_Node], parts: Parts) -> tuple[_Node, ...]:
    return tuple(part for part in parts if isinstance(part, kind))


def _action(node: tree.Node) -> tree.Node:
    """Anything else that stands alone is an expression that was broken in the wrong place."""
    if isinstance(node, tree.Call | tree.Comprehension | tree.Choice | tree.Body):
        return node
    raise mistakes.unused_value(node.span)


def _number(text: str, span: Span) -> int | float | str:
    if _VERSION.fullmatch(text):
        return text
    if whole := _WHOLE.fullmatch(text):
        if len(text) < 40:
            value = int(whole[1]) * (1024 if whole[2] else 1)
            if value < limits.WHOLE_NUMBER:
                return value
    elif not _FRACTION.fullmatch(text):
        raise error("this is not a number", span, "write it like 8192, 8k, 262_144, 0.5 or 1e-6")
    elif math.isfinite(float(text)):
        return float(text)
    raise error("this number is too large", span)


def _text(quoted: str, span: Span) -> str:
    try:
        text: str = json.loads(quoted, strict=False)
        text.encode()
    except ValueError:
        raise error(
            "this text has an escape that is not valid",
            span,
            "write `\\\\` for a backslash; paths may use `/` on every system",
        ) from None
    if len(text) > limits.TEXT_LENGTH:
        raise error(f"this text is longer than {limits.TEXT_LENGTH:,} characters", span)
    return text
