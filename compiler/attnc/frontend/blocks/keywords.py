"""The fields of each block, and the keywords such as `cuda` that need no quotes in them."""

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
        *("adapter", "adapter_revision", "switchable_adapters"),
        *("positions", "media", "stop_tokens", "pad_token", "placeholders", "ignore"),
    ),
    "cache": ("capacity", "form", "needs"),
    "target": (
        *("provider", "ort", "genai", "opset", "dtype"),
        *("quant", "quant_overrides", "contrib", "cache_dtype", "io", "text_only"),
    ),
}
REQUIRED: Mapping[str, Mapping[str, str]] = {
    "attention": {"heads": "8", "head_dim": "64", "mask": "k <= q"},
    "model": {"decoder": "...", "layers": "repeat(group, 12)"},
}


@dataclass(frozen=True)
class Keywords:
    """The `late` ones came after a release, so a spec's own definition of such a name wins."""

    what: str
    choices: Sequence[str]
    late: Sequence[str] = ()

    def has(self, text: str) -> bool:
        return options.spelling(text) in self.choices


@dataclass(frozen=True, eq=False)
class PerhapsKeyword(tree.Name):
    """A name where a keyword may stand. If it is not defined, it is a late one or misspelt."""

    keywords: Keywords


CAPABILITIES = Keywords("capability", tuple(NAMES))
_KEYWORDS = {
    "scores": Keywords("kind of scores", options.SCORES),
    "form": Keywords("form", options.FORMS),
    "needs": Keywords("need", options.NEEDS, late=("engine", "speculation", "scoring")),
    "provider": Keywords("provider", options.PROVIDERS),
    "io": Keywords("io", options.IOS),
    "dtype": Keywords("dtype", options.DTYPES),
    "cache_dtype": Keywords("cache dtype", options.CACHE_DTYPES),
    "quant": Keywords("quantisation", options.QUANTS),
    "quant_overrides": Keywords("quantisation", options.QUANTS),
}
_PIN = Keywords("release", ())


def is_keyword(text: str) -> bool:
    return any(keywords.has(text) for keywords in (CAPABILITIES, *_KEYWORDS.values()))


def field_value(field: tree.Field) -> tree.Node:
    """The field's expression, with its keywords and unquoted pins made texts."""
    keywords = _PIN if field.name.text in ("ort", "genai") else _KEYWORDS.get(field.name.text)
    return quote(field.value, keywords) if keywords else field.value


def quote(node: tree.Node, keywords: Keywords) -> tree.Node:
    """Only what can become the result, or an item of it, is a keyword. A condition is not."""
    match node:
        case tree.Name(span, text):
            if keywords.has(text) and options.spelling(text) not in keywords.late:
                return tree.Literal(span, text)
            return node if keywords is _PIN else PerhapsKeyword(span, text, keywords)
        case tree.Literal(span, int() | float()) if keywords is _PIN:
            return tree.Literal(span, span.source.text[span.start : span.end])  # 1.30 is not 1.3
        case tree.Parenthesised():
            return replace(node, inner=quote(node.inner, keywords))
        case tree.Choice():
            return replace(
                node, then=quote(node.then, keywords), otherwise=quote(node.otherwise, keywords)
            )
        case tree.List():
            return replace(node, items=tuple(quote(item, keywords) for item in node.items))
        case tree.Comprehension():
            return replace(node, item=quote(node.item, keywords))
        case tree.Binary(operator="+") if keywords is not _PIN:
            return replace(node, left=quote(node.left, keywords), right=quote(node.right, keywords))
        case tree.Body():
            return replace(node, result=quote(node.result, keywords))
    return node
