"""Source text to a syntax tree."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from itertools import pairwise, takewhile
from typing import Any

from lark import Lark, Token, UnexpectedCharacters, UnexpectedToken

from attnc import limits
from attnc.diagnostics import AttncError, Source, Span, error, raise_together
from attnc.resources import GRAMMAR
from attnc.syntax import mistakes, tree
from attnc.syntax.builder import Builder
from attnc.usercache import user_cache

FORMAT = "1"

_HEADER = re.compile(r"(?:\s|#[^\n]*+)*+(?:kv[^\S\n]+([^\s#]+))?")
CONTINUES_A_LINE = {"then", "else", "and", "or", ",", "}"}


@lru_cache(maxsize=32)  # a compile reads the same files for the plan, the config and the copy
def parse(source: Source, reader: bool = True) -> tree.Module:
    """The file's tree. Raises an `AttncError` with a mistake for each statement that has one.

    Without `reader`, it ends at `reader:`.
    """
    _check_format(source)
    wanted = takewhile(lambda token: reader or not _is_reader_label(token), lex(source))
    tokens: Sequence[Token] = [token for token in wanted if token.type != "COMMENT"]
    found: list[AttncError] = []
    while tokens and len(found) < limits.MISTAKES:
        try:
            statements = _statements(tokens)[1:]
            break
        except AttncError as mistake:
            found.append(mistake)
            tokens = _next_statement(tokens, mistake)
    raise_together(found)
    for statement in statements:
        if isinstance(statement, tree.ReaderLabel) and statement.span.column != 1:
            raise error("`reader:` must not be indented", statement.span)
        if isinstance(statement, tree.Version):
            raise error("the format's version is given twice", statement.span, "remove this line")
    module = tree.Module(
        Span(source, 0, len(source.text)),
        tuple(s for s in statements if isinstance(s, tree.Statement)),
        next((s.span for s in statements if isinstance(s, tree.ReaderLabel)), None),
    )
    _check_nesting(module)
    return module


def lex(source: Source) -> Iterator[Token]:
    """All tokens but spaces, ending in a line break. Each token's `value` is its span."""
    try:
        for token in _lark().lex(source.text + "\n", dont_ignore=True):
            if token.type != "SPACE":
                start = token.start_pos or 0
                token.value = Span(source, start, start + len(token))
                yield token
    except UnexpectedCharacters as problem:
        raise mistakes.stray_character(source, problem.pos_in_stream or 0) from None


def _is_reader_label(token: Token) -> bool:
    return token.type == "READER" and token.column == 1


@cache
def _lark() -> Lark:
    grammar = (GRAMMAR / "kv.lark").read_text(encoding="utf-8")
    tables: str | bool = False  # Lark builds them anew if they are stale or cannot be kept
    with suppress(OSError, RuntimeError):
        user_cache().mkdir(parents=True, exist_ok=True)
        tables = str(user_cache() / "parser-tables")
    options = {"parser": "lalr", "lexer": "basic", "keep_all_tokens": True}
    return Lark(grammar, cache=tables, transformer=Builder(), **options)


def _check_format(source: Source) -> None:
    """Comes before lexing, because a later format may have syntax that this one lacks."""
    header = _HEADER.match(source.text)
    assert header
    if header[1] is None:
        span = Span(source, header.end(), header.end() + 1)
        hint = f"start the file with `kv {FORMAT}`"
        if source.text.startswith(("//", "/*"), header.end()):
            hint = f"a comment starts with `#`, and only comments come before `kv {FORMAT}`"
        elif source.text.startswith("{", header.end()):
            hint = "this is JSON, not a spec; `attnc init` writes a spec from a config.json"
        raise error("the format's version is missing", span, hint)
    if header[1] != FORMAT:
        newer = header[1].isdigit() and header[1] != "0"
        raise error(
            f"this attnc reads format {FORMAT}, not `{header[1]}`",
            Span(source, *header.span(1)),
            "upgrade attnc" if newer else f"write `kv {FORMAT}`",
        )


def _statements(tokens: Sequence[Token]) -> list[tree.Node]:
    parser: Any = _lark().parse_interactive()  # Lark does not annotate it
    fed: list[Token] = []
    brackets: list[Token] = []
    for token, following in pairwise([*tokens, None]):
        assert token is not None
        choices = parser.choices()
        if token.type == "NEWLINE":
            continued = following is not None and (
                following.type == "NEWLINE" or str(following) in CONTINUES_A_LINE
            )
            ends = "NEWLINE" in choices or (fed and fed[-1].type == "IMPORT")
            if continued or not ends or (brackets and brackets[-1] != "{"):
                continue
        elif token.isidentifier() and token.type not in choices and "NAME" in choices:
            if "NUMBER" in choices and token in ("if", "fn", "not"):
                raise mistakes.needs_parentheses(token)
            token = _as_name(token)
        try:
            parser.feed_token(token)
        except UnexpectedToken:
            raise mistakes.unexpected(token, parser.accepts(), fed, brackets) from None
        fed.append(token)
        if token in ("(", "[", "{"):
            brackets.append(token)
            if len(brackets) > limits.NESTING:
                raise _too_deep(token.value)
        elif token in (")", "]", "}"):
            brackets.pop()
    if fed[-1].type != "NEWLINE" or brackets:
        raise mistakes.unfinished(parser.accepts(), fed, brackets)
    statements: list[tree.Node] = parser.feed_token(Token("$END", ""))
    return statements


def _as_name(keyword: Token) -> Token:
    name = Token("NAME", str(keyword))
    name.value = keyword.value
    return name


def _next_statement(tokens: Sequence[Token], mistake: AttncError) -> Sequence[Token]:
    """The tokens from the first statement after a mistake that begins in the first column."""
    span = mistake.diagnostics[0].span
    assert span
    for index, (token, following) in enumerate(pairwise(tokens)):
        begins = token.column == 1 and token in mistakes.STATEMENTS and following != "="
        if begins and token.value.start > span.start:
            return tokens[index:]
    return ()


def _check_nesting(module: tree.Module) -> None:
    level: list[tree.Node] = list(module.statements)
    for _ in range(limits.NESTING):
        level = [child for node in level for child in tree.children(node)]
    if level:
        raise _too_deep(level[0].span)


def _too_deep(span: Span) -> AttncError:
    return error(
        f"this expression is nested more than {limits.NESTING} deep",
        span,
        "name its parts with `let`",
    )
