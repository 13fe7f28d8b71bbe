import pytest

from attnc.diagnostics import Source
from attnc.syntax.parser import parse
from tests.support.kv import refusal, transcript

CASES = {
    "format": [
        "",
        "# A comment.\nimport std.masks",
        "kv 2\nlet x = @future",
        "kv 1.0",
        "kv 1\nkv 1",
        '{"model_type": "llama"}',
    ],
    "characters": [
        "let x = 'text'",
        "let x = \u201ctext\u201d",
        'let x = "open',
        "let x = 1;",
        "cache { capacity: 8k }",
        "mask m = a && b",
        "let gr\u00f6\u00dfe = 1",
        "let x = \x1b[31m",
        "let x = 1 \u2212 2",
        "// A comment.",
    ],
    "literals": [
        "let x = 1.5k",
        "let x = 0x10",
        "let x = .5",
        "let x = 1e999",
        "let x = 99999999999999999999",
        'let x = "C:\\models\\mine"',
        'let x = "\\ud800"',
    ],
    "statements": [
        "atention a { }",
        "x = 1",
        "attention { heads = 1 }",
        "model main { }",
        "let x",
        "let x =",
        "reader:\nlet x = 1\nreader:",
        "  reader:",
        "fn f(x) {\n  if x then 1\n  2\n}",
        "fn f(x) {\n  if x then f(1)\n}",
        "let f(x) = x",
        "fn f = 1",
        "let x = 1 let y = 2",
        "cache { capacity = 8k form = auto }",
        "cache {\n  capacity =\n  form = auto\n}",
        "let x =\nlet y = 2",
        'import "parts.kv"',
        "import ..parts",
        "import parts/mine",
        "import\nlet x = 1",
    ],
    "expressions": [
        "mask m = 0 <= q - k < 8",
        "mask m = q = k",
        "let x = 1 + if a then b else c",
        "let x = if a then b",
        "let x = if a { b } else { c }",
        "let x = 1 + * 2",
        "let x = 1\n  + 2",
        "let x = f(1 2)",
        "fn f(x) {\n  let y = x\n}",
        "fn f(x) {\n  x\n  x + 1\n}",
        "fn f(x) {\n  return x\n}",
        "fn f(x) {\n  y = x\n  y\n}",
    ],
    "brackets": [
        "let x = f(1, 2",
        "let x = [1, 2)",
        "let x = 1)",
        "cache {\n  capacity = 8k\n\ntarget cpu { ort = 1.32 }",
        "let x = f(1,\nlet y = 2",
        "let x = f(1\nmodel { }",
    ],
    "several": ["let x = 1 +* 2\nlet fine = 1\nfn f( = 2\ncache { form auto }"],
}


@pytest.mark.parametrize("topic", CASES)
def test_message(topic, snapshot):
    texts = [text if topic == "format" else f"kv 1\n{text}" for text in CASES[topic]]
    snapshot(
        transcript(
            (text.replace("\x1b", "<escape>"), refusal(parse, Source("spec.kv", text)))
            for text in texts
        )
    )
