"""Chat templates in Jinja's sandbox, with the settings and functions that transformers gives."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from attnc.diagnostics import error

Messages = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]] | None

_REASONING = ("reasoning_content", "thinking", "reasoning")


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def environment() -> ImmutableSandboxedEnvironment:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals["raise_exception"] = _refuse
    sandbox.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return sandbox


def render(
    template: str, messages: Messages, special_tokens: Mapping[str, str], tools: Tools = None
) -> str:
    """The conversation's text, up to where the assistant's next turn begins."""
    messages = [*map(_prepared, messages)]
    given = {"messages": messages, "tools": tools, "documents": None, "add_generation_prompt": True}
    try:
        return environment().from_string(template).render({**special_tokens, **given})
    except Exception as failure:  # a template can raise whatever Python can
        raise error("the chat template refuses the conversation", notes=[str(failure)]) from None


def _prepared(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """A null field counts as absent, and reasoning goes under each name that templates read."""
    fields = {key: value for key, value in message.items() if value is not None}
    for key in _REASONING:
        if key in fields:
            return {"thinking": fields[key], **fields, "reasoning_content": fields[key]}
    return fields


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts the keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
