"""A very small spec for tests of the language, in which any statement can be swapped."""

import re
from textwrap import dedent

import pytest

from attnc import AttncError
from attnc.frontend.load import load

_STATEMENTS = {
    "attention a": "{ heads = 4, head_dim = 8, mask = k <= q }",
    "fn embedded": '(tokens) = lookup(tokens, weight("embed.weight", [50, 32]))',
    "fn block": "(x, layer) = x + attend(layer, x, x, x)",
    "fn forward": '(tokens, layers) = linear(fold(layers, embedded(tokens), block), "embed", 50)',
    "model": "{ decoder = forward, layers = [a, a] }",
    "target cpu": '{ ort = "1.32" }',
}


def completed(text="", without=()):
    """`text`, then each statement of the small spec that it does not have a version of."""
    text = dedent(text).strip("\n")
    rest = [
        f"{head} {tail}".replace(" (", "(", 1) if head.startswith("fn") else f"{head} {tail}"
        for head, tail in _STATEMENTS.items()
        if head not in without and not re.search(rf"^{head}\b", text, re.MULTILINE)
    ]
    return "\n".join(["kv 1", text, *rest, ""])


def write(folder, text, name="spec.kv"):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def loaded(folder, text="", *, shrink=False, **options):
    return load(write(folder, completed(text)), options, shrink=shrink)


def refusal(function, *arguments, **options):
    with pytest.raises(AttncError) as raised:
        function(*arguments, **options)
    return str(raised.value)


def transcript(pairs):
    """Each input above what the user is told, for a snapshot."""
    return "\n".join(f"{'=' * 72}\n{given}\n{'-' * 72}\n{told}" for given, told in pairs)


def refusals(folder, cases):
    """The transcript of statements that make the small spec wrong. A case may have options."""
    pairs = []
    for case in cases:
        text, options = case if isinstance(case, tuple) else (case, {})
        shown = dedent(text).strip("\n") + (f"\nwith {options}" if options else "")
        if len(shown) > 600:
            shown = f"{shown[:200]} ... {shown[-100:]}"
        pairs.append((shown.strip(), refusal(loaded, folder, text, **options)))
    return transcript(pairs)
