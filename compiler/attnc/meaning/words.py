"""The fields of each block, and the words such as `cuda` that need no quotes in them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from attnc import options
from attnc.syntax import tree
from attnc.targets.table import NAMES

FIELDS: Mapping[str, tuple[str, ...]] = {
    "attention": (
        *("heads", "kv_heads", "head_dim", "scale", "softcap"),
        *("rope", "mask", "bias", "scores"),
    ),
    "model": (
        *("decoder", "layers", "weights", "revision"),
        *("positions", "media", "stop_tokens", "ignore"),
    ),
    "cache": ("capacity", "form", "needs"),
    "target": ("provider", "ort", "genai", "opset", "dtype", "quant", "quant_overrides"),
}
REQUIRED: Mapping[str, Mapping[str, str]] = {
    "attention": {"heads": "8", "head_dim": "64", "mask": "k <= q"},
    "model": {"decoder": "...", "layers": "repeat(group, 12)"},
}


@dataclass(frozen=True)
class Words:
    what: str
    choices: Sequence[str]

    def has(self, text: str) -> bool:
        return options.spelling(text) in self.choices


@dataclass(frozen=True, eq=False)
class PerhapsWord(tree.Name):
    """A name where a word may stand, but which is none: if it is not defined, it is misspelt."""

    words: Words


CAPABILITIES = Words("capability", tuple(NAMES))
_WORDS = {
    "scores": Words("kind of scores", options.SCORES),
    "form": Words("form", options.FORMS),
    "needs": Words("need", options.NEEDS),
    "provider": Words("provider", options.PROVIDERS),
    "dtype": Words("dtype", options.DTYPES),
    "quant": Words("quantisation", options.QUANTS),
    "quant_overrides": Words("quantisation", options.QUANTS),
}
_PIN = Words("release", ())


def is_word(text: str) -> bool:
    return any(words.has(text) for words in (CAPABILITIES, *_WORDS.values()))


def field_value(field: tree.Field) -> tree.Node:
    """The field's expression, with its words and unquoted pins made texts."""
    words = _PIN if field.name.text in ("ort", "genai") else _WORDS.get(field.name.text)
    return quote(field.value, words) if words else field.value


def quote(node: tree.Node, words: Words) -> tree.Node:
    """Only what can become the result, or an item of it, is a word. A condition is not."""
    match node:
        case tree.Name(span, text):
            if words.has(text):
                return tree.Literal(span, text)
            return node if words is _PIN else PerhapsWord(span, text, words)
        case tree.Literal(span, int() | float()) if words is _PIN:
            return tree.Literal(span, span.source.text[span.start : span.end])  # 1.30 is not 1.3
        case tree.Parenthesised():
            return replace(node, inner=quote(node.inner, words))
        case tree.Choice():
            return replace(
                node, then=quote(node.then, words), otherwise=quote(node.otherwise, words)
            )
        case tree.List():
            return replace(node, items=tuple(quote(item, words) for item in node.items))
        case tree.Comprehension():
            return replace(node, item=quote(node.item, words))
        case tree.Binary(operator="+") if words is not _PIN:
            return replace(node, left=quote(node.left, words), right=quote(node.right, words))
        case tree.Body():
            return replace(node, result=quote(node.result, words))
    return node
