"""The formatter. It keeps the author's line breaks, and sets spaces, indents and last commas."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from attnc.diagnostics import Source
from attnc.syntax import tree
from attnc.syntax.parser import CONTINUES_A_LINE, lex, parse

_INDENT = "  "
_OPENERS, _CLOSERS = ("(", "[", "{"), (")", "]", "}")


@dataclass(frozen=True)
class _Piece:
    """A token or a comment, and the number of line breaks before it."""

    text: str
    start: int
    breaks: int

    @property
    def end(self) -> int:
        return self.start + len(self.text)

    @property
    def is_comment(self) -> bool:
        return self.text.startswith("#")


@dataclass
class _Roles:
    """What the tree knows about tokens that look alike, by their offsets."""

    items: set[int] = field(default_factory=set)  # begin a statement, field, argument or the like
    comma_may_follow: set[int] = field(default_factory=set)
    operands: set[int] = field(default_factory=set)  # brackets that neither call nor index
    signs: set[int] = field(default_factory=set)


def formatted(source: Source) -> str:
    """The source in the standard layout. Raises an `AttncError` if it does not parse."""
    module = parse(source)
    roles = _roles(module)
    pieces = list(_without_spare_commas(list(_pieces(source))))
    pieces = list(_with_last_commas(pieces, roles))
    text = "".join(_laid_out(pieces, roles)) + "\n"
    assert _shape(parse(Source(source.name, text))) == _shape(module), "the meaning changed"
    return text


def _pieces(source: Source) -> Iterator[_Piece]:
    breaks = 0
    for token in lex(source):
        if token.type == "NEWLINE":
            breaks += 1
        else:
            yield _Piece(token.rstrip(), token.value.start, breaks)
            breaks = 0


def _roles(module: tree.Module) -> _Roles:
    roles = _Roles()
    if module.reader:
        roles.items.add(module.reader.start)
    for node in tree.walk(module):
        start = node.span.start
        if isinstance(node, tree.Statement | tree.Field | tree.Check):
            roles.items.add(start)
        elif isinstance(node, tree.Body):
            roles.items.add(node.result.span.start)
        elif isinstance(node, tree.Unary) and node.operator == "-":
            roles.signs.add(start)
        elif isinstance(node, tree.Parenthesised | tree.List | tree.Comprehension):
            roles.operands.add(start)
        listed = node.items if isinstance(node, tree.List) else ()
        for item in (node,) if isinstance(node, tree.Argument | tree.Parameter) else listed:
            roles.items.add(item.span.start)
            roles.comma_may_follow.add(item.span.end)
    return roles


def _without_spare_commas(pieces: Sequence[_Piece]) -> Iterator[_Piece]:
    """A comma is spare before a bracket on its line, and at the end of a line of fields."""
    brackets: list[str] = []
    breaks = 0  # before a comma that has just been dropped
    for piece, following in zip(pieces, [*_next_code(pieces)[1:], None], strict=True):
        if piece.text == "," and following and _is_spare(following, brackets[-1]):
            breaks = piece.breaks
            continue
        if piece.text in _OPENERS:
            brackets.append(piece.text)
        elif piece.text in _CLOSERS:
            brackets.pop()
        yield replace(piece, breaks=max(piece.breaks, breaks))
        breaks = 0


def _with_last_commas(pieces: Sequence[_Piece], roles: _Roles) -> Iterator[_Piece]:
    """A list ends in a comma if its bracket is on a later line."""
    for piece, following in zip(pieces, [*_next_code(pieces)[1:], None], strict=True):
        yield piece
        closed_later = following and following.text in (")", "]") and following.breaks
        if closed_later and piece.end in roles.comma_may_follow:
            yield _Piece(",", -1, 0)


def _is_spare(after_comma: _Piece, bracket: str) -> bool:
    if bracket != "{":
        return after_comma.text in _CLOSERS and not after_comma.breaks
    ends_line = after_comma.breaks > 0 and after_comma.text not in CONTINUES_A_LINE
    return ends_line or after_comma.text == "}"


def _laid_out(pieces: Sequence[_Piece], roles: _Roles) -> Iterator[str]:
    opened: list[int] = []  # for each open bracket, the indent of the line that it counts from
    indent = 0
    code = ""  # the last token that is not a comment
    for index, (piece, next_code) in enumerate(zip(pieces, _next_code(pieces), strict=True)):
        before = pieces[index - 1] if index else None
        if piece.text in _CLOSERS:
            indent = opened.pop()
        elif piece.breaks:
            indent = opened[-1] + 1 if opened else 0
            if next_code and _continues(next_code, code, bool(opened), roles):
                indent += 1
        if before and piece.breaks:
            at_an_edge = before.text in _OPENERS or piece.text in _CLOSERS
            yield "\n" * (1 if at_an_edge else min(piece.breaks, 2)) + _INDENT * indent
        elif before:
            yield _gap(before, piece, roles)
        yield piece.text
        if piece.text in _OPENERS:
            opened.append(indent)
        if not piece.is_comment:
            code = piece.text


def _next_code(pieces: Sequence[_Piece]) -> list[_Piece | None]:
    """Each piece itself, or for a comment the token after it, whose indent it takes."""
    found: list[_Piece | None] = []
    token = None
    for piece in reversed(pieces):
        token = token if piece.is_comment else piece
        found.append(token)
    return found[::-1]


def _continues(piece: _Piece, previous: str, nested: bool, roles: _Roles) -> bool:
    begins = piece.start in roles.items or previous in ("", *_OPENERS)
    return not (begins or piece.text in (*_CLOSERS, "{") or (nested and piece.text == "for"))


def _gap(before: _Piece, piece: _Piece, roles: _Roles) -> str:
    if piece.is_comment:
        return "  "
    tight = (
        before.text in ("(", "[", ".")
        or piece.text in (")", "]", ".", ",")
        or before.start in roles.signs
        or (piece.text in ("(", "[") and piece.start not in roles.operands)
        or (before.text, piece.text) == ("{", "}")
    )
    return "" if tight else " "


def _shape(module: tree.Module) -> list[object]:
    """The tree without its spans."""
    shape: list[object] = []
    for node in tree.walk(module):
        shape += type(node), len(list(tree.children(node))), getattr(node, "path", None)
        shape += (value for value in vars(node).values() if isinstance(value, str | int | float))
    return shape
