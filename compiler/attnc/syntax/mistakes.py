"""What to tell a user whose text does not parse."""

from __future__ import annotations

import unicodedata
from collections.abc import Sequence, Set

from lark import Token

from attnc.diagnostics import AttncError, Source, Span, did_you_mean, error

STATEMENTS = (
    *("import", "let", "fn", "mask", "bias", "feature"),
    *("attention", "model", "cache", "target"),
)

_INSTEAD = {
    "'\u2018\u2019\u201c\u201d`": 'write text in plain double quotes, "like this"',
    ";": "a line break ends a statement",
    ":": "write `name = value`",
    "&": "write `and`",
    "|": "write `or`",
    "!~": "write `not`",
    "^": "write `**` for a power",
    "?": "write `if condition then a else b`",
    "\\": "to continue a line, put the expression in parentheses",
}
_PUNCTUATION = {
    "EQUAL": "`=`",
    "THEN": "`then`",
    "ELSE": "`else`",
    "IN": "`in`",
    "COMMA": "`,`",
    "RPAR": "`)`",
    "RSQB": "`]`",
    "LBRACE": "`{`",
    "NEWLINE": "the end of the line",
    "RBRACE": "`}`",
}


def stray_character(source: Source, position: int) -> AttncError:
    character = source.text[position]
    span = Span(source, position, position + 1)
    if character == '"':
        return error("this text has no closing quote", span, 'end it with `"` on the same line')
    hint = next((hint for these, hint in _INSTEAD.items() if character in these), None)
    if character.isascii() and character.isprintable():
        return error(f"unexpected `{character}`", span, hint)
    described = f"U+{ord(character):04X} {unicodedata.name(character, '')}".strip()
    hint = hint or "only comments and texts may hold such characters"
    return error(f"unexpected character {described}", span, hint)


def needs_parentheses(token: Token) -> AttncError:
    hint = f"put the whole `{token}` expression in parentheses"
    return error(f"`{token}` cannot follow this operator", token.value, hint)


def unused_value(span: Span) -> AttncError:
    hint = (
        "name it with `let`, since a body's result is its last line; to continue a line, end it "
        "with the operator"
    )
    return error("this value is not used", span, hint)


def unexpected(
    token: Token, accepted: Set[str], before: Sequence[Token], brackets: Sequence[Token]
) -> AttncError:
    """`before` has the tokens that the parser took, and `brackets` those still open."""
    last = before[-1]
    if "IMPORT" in accepted:
        listed = f"a statement starts with one of {', '.join(STATEMENTS)}"
        hint = _hint(token, accepted, last) or did_you_mean(token, STATEMENTS) or listed
        return error(f"expected a statement, found {_found(token)}", token.value, hint)
    # When something is left unfinished, the parser reads on into the next statement or field.
    if brackets and any(t in STATEMENTS and t.value.column == 1 for t in (token, last)):
        return _unclosed(brackets[-1])
    begins = last in STATEMENTS or (last.type == "NAME" and token == "=")
    if begins and before[-2:-1] == ["="] and last.value.line > before[-2].value.line:
        return error("expected a value after `=`", before[-2].value)
    if token.type in ("COMPARE", "IN") and "AND" in accepted:
        return error("comparisons cannot be chained", token.value, "write `a < b and b < c`")
    if token == "}" and brackets[-1:] == ["{"] and "NEWLINE" in accepted and "ELSE" not in accepted:
        hint = "end the body with the expression that it gives"
        return error("this body has no result", token.value, hint)
    message = f"expected {_expected(accepted)}, found {_found(token)}"
    return error(message, token.value, _hint(token, accepted, last))


def unfinished(
    accepted: Set[str], before: Sequence[Token], brackets: Sequence[Token]
) -> AttncError:
    if brackets:
        return _unclosed(brackets[-1])
    return error(f"expected {_expected(accepted)} after `{before[-1]}`", before[-1].value)


def _unclosed(bracket: Token) -> AttncError:
    closer = ")]}"["([{".index(bracket)]
    return error(f"this `{bracket}` is never closed", bracket.value, f"add the missing `{closer}`")


def _hint(token: Token, accepted: Set[str], last: Token) -> str | None:
    if token.type == "READER":
        return "`reader:` stands on a line of its own, once in a file"
    if last == "return":
        return "a body's last expression is its result, without `return`"
    if token == "(" and "EQUAL" in accepted:
        return "a function is written `fn name(a, b) = value`"
    if token == "=" and "COMPARE" in accepted:
        return "`==` compares, and `let name = value` names a value"
    if token == "." and "NUMBER" in accepted:
        return "a number starts with a digit, like 0.5"
    if token == "//":
        return "a comment starts with `#`"
    if token.type in ("TEXT", "NEWLINE") and last == "import":
        return "write `import parts.mine` for the file parts/mine.kv"
    if last == "import" or (token == "/" and "DOT" in accepted):
        return "an import names a file at or below this one's folder, with dots between the names"
    if "THEN" in accepted:
        return "write `if condition then a else b`"
    if "ELSE" in accepted:
        return "every `if` needs an `else`"
    if last.type == "NEWLINE" and token.type in ("PLUS", "MINUS", "TIMES", "COMPARE"):
        return "to continue a line, put the operator at the end of the line before"
    return None


def _expected(accepted: Set[str]) -> str:
    if "NUMBER" in accepted:
        return "a value"
    names = ["a name"] if "NAME" in accepted else []
    if "LPAR" in accepted and "DOT" not in accepted:
        names.append("`(`")
    if "AND" in accepted:  # `in` is then one of many operators
        accepted = accepted - {"IN"}
    if "ELSE" in accepted:
        accepted = accepted - {"NEWLINE"}
    names += [words for kind, words in _PUNCTUATION.items() if kind in accepted]
    return " or ".join(filter(None, (", ".join(names[:-1]), names[-1])))


def _found(token: Token) -> str:
    return {"NEWLINE": "the end of the line", "TEXT": "a text"}.get(token.type, f"`{token[:40]}`")
