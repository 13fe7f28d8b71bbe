"""A small spec with an image tower, in which any statement can be swapped."""

import re
from textwrap import dedent

from tests.support.kv import completed

_STATEMENTS = {
    "attention p": " { heads = 4, kv_heads = 2, head_dim = 8, mask = true }",
    "fn mixed": '(h) = h + attend(p, linear(h, "q", 32), linear(h, "k", 16), linear(h, "v", 16))',
    "fn see": '(pixels, x, y) = pool_patches(mixed(linear(pixels, "in", 32)), 2)',
    "let eye": " = image_encoder(3, 12, see)",
    "fn embedded": '(tokens) = with_media(lookup(tokens, weight("embed.weight", [50, 32])))',
    "model": ' { decoder = forward, layers = [a, a], media = media("gemma4", eye) }',
}


def statements(text=""):
    """`text`, then each statement of the tower that it does not have a version of."""
    text = dedent(text).strip("\n")
    rest = [h + t for h, t in _STATEMENTS.items() if not re.search(rf"^{h}\b", text, re.MULTILINE)]
    return "\n".join(["import std.towers", text, *rest])


def with_tower(text=""):
    return completed(statements(text))
