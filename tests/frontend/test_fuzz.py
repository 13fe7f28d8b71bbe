"""Any text gives a plan or a diagnostic, and whatever parses can be formatted."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import attnc
from attnc.diagnostics import Source
from attnc.frontend.blocks.keywords import FIELDS
from attnc.frontend.builtins.registry import BUILTINS
from attnc.frontend.values import Builtin
from attnc.resources import SPECS, STDLIB
from attnc.syntax.layout import formatted
from attnc.syntax.mistakes import STATEMENTS
from attnc.syntax.parser import lex, parse
from tests.support.kv import completed, write

PUNCTUATION = [*'()[]{},.=+-*/%<>#"\n', "**", "//", "==", "<=", "!="]
KEYWORDS = [*STATEMENTS, "kv", "if", "then", "else", "and", "or", "not", "for", "in", "within"]
NUMBERS = [*"012348", "32", "50", "-1", "0.5", "1e-30", "1e38", "1e308", "8k", str(2**31 - 1)]
OPERATORS = ["+", "-", "*", "/", "//", "%", "**", "<", "<=", ">", ">=", "==", "!=", "and", "or"]
OPERATORS += ["in", "not in"]
LEAVES = [
    *(*NUMBERS, str(2**62), "true", "false", "none", '""', '"w"', "[]", "[1, 2, 3, 4]", "1.28.0"),
    *("a", "q", "k", "head", "(k <= q)", "runs_of([3])", "silu", "forward", "auto", "cuda"),
    *("record(index = 1)", 'weight("w", [32])'),
]
FUNCTIONS = {name: f for name, f in BUILTINS.items() if isinstance(f, Builtin) and f.parameters}

tokens = st.sampled_from([*PUNCTUATION, *KEYWORDS, *NUMBERS, "x", '"text"'])


def grown(leaves, templates, depth):
    """Text from templates, whose holes are filled from themselves or, in the end, the leaves."""

    @st.composite
    def grow(draw):
        def at(level):
            if level == depth or not draw(st.integers(0, depth - level)):
                return draw(leaves)
            template = draw(st.sampled_from(templates))
            return re.sub(r"\$", lambda hole: at(level + 1), template)

        return at(0)

    return grow()


TEMPLATES = [
    *(f"($ {operator} $)" for operator in OPERATORS),
    *(f"({prefix} $)" for prefix in ("-", "not", "fn(x) =", "fn(x, y) =")),
    *("[$, $]", "$[$]", "$.index", "[$ for x in $]", "(if $ then $ else $)"),
    *("[$ for x in $ if $]", "{\nif $ then require($, $)\n$ }"),
    "within $ {\nlet x = $\nin_f32 { x } }",
    *(
        f"{name}({', '.join('$' * count)})"
        for name, f in FUNCTIONS.items()
        for count in range(len(f.parameters) - len(f.defaults), len(f.parameters) + 1)
    ),
]


def expressions(*names):
    return grown(st.sampled_from([*names * 10, *LEAVES]), TEMPLATES, depth=2)


terms = grown(
    st.sampled_from([*["q", "k"] * 8, "head", "[1, 2, 3, 4][head]", *NUMBERS]),
    [*(f"($ {operator} $)" for operator in OPERATORS[:6]), "min($, $)", "select(k < 3, $, $)"],
    depth=2,
)
predicates = grown(
    st.tuples(terms, st.sampled_from(OPERATORS[7:13]), terms).map(" ".join)
    | st.sampled_from(["together(runs_of([3]))", "together(first_tokens(5))", "true", "false"]),
    ["($ and $)", "($ or $)", "(not $)"],
    depth=2,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


def plans_or_refuses(folder, text):
    try:
        assert str(attnc.explain(write(folder, text)))
    except attnc.AttncError as refusal:
        assert str(refusal).startswith("error: ")


def comments(source):
    return [token.rstrip() for token in lex(source) if token.type == "COMMENT"]


def formats_or_refuses(text):
    source = Source("spec.kv", text)
    try:
        parse(source)
    except attnc.AttncError as refusal:
        assert str(refusal).startswith("error: ")
        return False
    tidy = Source("spec.kv", formatted(source))  # which itself asserts that the tree is the same
    assert formatted(tidy) == tidy.text
    assert comments(tidy) == comments(source)
    return True


@st.composite
def edited(draw, paths, insertions, replace):
    text = draw(st.sampled_from(paths)).read_text(encoding="utf-8")
    parts = re.findall(r'#.*\n|"[^"]*"|[\w.-]+|[<>=!]=|\*\*|//|\s+|.', text)
    for _ in range(draw(st.integers(1, 4))):
        at = draw(st.integers(0, len(parts) - 1))
        parts[at : at + replace] = [draw(insertions)]
    return "".join(parts)


@given(st.binary() | st.text().map("kv 1\n".__add__))
def test_any_content(folder, content):
    plans_or_refuses(folder, content)


@settings(max_examples=200)
@given(st.lists(tokens, max_size=12))
def test_any_tokens(soup):
    for start in ("", "let x = ", "fn f(x) { ", "cache { "):
        formats_or_refuses(f"kv 1\n{start}{' '.join(soup)}")


@settings(max_examples=60)
@given(edited([SPECS / "smollm2.kv", SPECS / "gemma4.kv"], tokens | st.just(""), replace=1))
def test_a_ready_spec_with_slips(folder, text):
    plans_or_refuses(folder, text)


@settings(max_examples=60)
@given(
    edited(
        [SPECS / "gemma4.kv", STDLIB / "masks.kv", STDLIB / "nn.kv"],
        st.sampled_from([" ", "\t", "\n", "\n\n\n", " # note\n", "\n# note \n", ","]),
        replace=0,
    )
)
def test_any_layout(text):
    formats_or_refuses(text)


@settings(max_examples=200)
@given(st.sampled_from([(b, f) for b in FIELDS for f in FIELDS[b]]), expressions())
def test_any_value_in_any_field(folder, place, value):
    block, field = place
    text = completed("cache { capacity = 64 }")
    line = re.search(rf"(?m)^{block}\b.*", text)[0]
    others = re.sub(rf"\b{field} = (\[.*?\]|[^,}}]*),?", "", line)
    text = text.replace(line, others.replace("{", f"{{ {field} = {value},", 1))
    assert formats_or_refuses(text)
    plans_or_refuses(folder, text)


@settings(max_examples=300)
@given(expressions("x", "x", "layer"))
def test_any_tensor_program(folder, value):
    plans_or_refuses(folder, completed(f"fn block(x, layer) = attend(layer, x, x, x) + ({value})"))


@settings(max_examples=80)
@given(st.sampled_from(["", "k <= q and "]), predicates, terms | st.just("none"))
def test_any_mask_and_bias(folder, causal, mask, bias):
    group = f"attention a {{ heads = 4, head_dim = 8, mask = {causal}{mask}, bias = {bias} }}"
    plans_or_refuses(folder, completed(group))
