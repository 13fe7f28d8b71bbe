"""Editing the `ort` pins of a spec, and not one byte besides."""

from __future__ import annotations

import re
from collections.abc import Collection

from attnc.diagnostics import Span, error
from attnc.frontend.modules import File
from attnc.syntax import tree
from attnc.textfiles import decode


def with_pin(spec: File, original: bytes, targets: Collection[str], pin: str) -> bytes:
    """The spec's bytes, with the named targets pinned to `pin`."""
    fields = {
        block.name.text: field.value
        for block in spec.module.blocks("target")
        for field in block.fields
        if field.name.text == "ort"
    }
    literals = {name: _literal(spec, value) for name, value in fields.items()}
    spans = set()
    for name in targets:
        if (literal := literals[name]) is None:
            raise error(
                f"the pin of target `{name}` is not written out in this file",
                fields[name].span,
                f'change it to "{pin}" by hand, then run `attnc lock {spec.name}`',
            )
        if other := next(
            (n for n in literals if literals[n] is literal and n not in targets), None
        ):
            raise error(
                f"targets `{name}` and `{other}` share this pin",
                literal.span,
                "leave out `--target` to move both, or give each a pin of its own",
            )
        spans.add(literal.span)

    text, encoding = decode(original)
    mark = original.removesuffix(text.encode(encoding))
    for span in sorted(spans, key=lambda span: -span.start):
        start = _offset(text, span)
        text = f'{text[:start]}"{pin}"{text[start + span.end - span.start :]}'
    return mark + text.encode(encoding)


def _literal(spec: File, node: tree.Node) -> tree.Literal | None:
    """The text behind a value, through any `let` of the same file. The spec has no cycles."""
    while True:
        named = spec.definitions.get(node.text) if isinstance(node, tree.Name) else None
        if isinstance(named, tree.Definition):
            node = named.value
        elif isinstance(node, tree.Parenthesised):
            node = node.inner
        else:
            return node if isinstance(node, tree.Literal) else None


def _offset(text: str, span: Span) -> int:
    """Where a span starts in text that still has its byte-order mark and its own line ends."""
    first = len(text) - len(text.lstrip("\ufeff"))
    starts = [first, *(end.end() for end in re.finditer(r"\r\n|\r|\n", text))]
    return starts[span.line - 1] + span.column - 1
