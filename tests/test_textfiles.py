"""Files as editors and operating systems really save them."""

import re

import pytest

import attnc
from attnc.resources import SPECS
from attnc.textfiles import read_json
from tests.support.kv import refusal, transcript, write

SAVED = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "tabs": lambda text: text.replace("  ", "\t"),
    "no final line break": str.rstrip,
    "spaces at line ends": lambda text: text.replace("\n", " \t\n"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n\n"),
}
TYPED = {
    "no-break spaces": lambda text: text.replace(" = ", "\u00a0=\u00a0"),
    "accents in comments": lambda text: text.replace("\n", " # Größe 模型 \u2028 🙂\n"),
    "trailing commas": lambda text: re.sub(r"(?m)^(  \w+ = .*)$", r"\1,", text).replace(")", ",)"),
    "other spellings": lambda text: text.replace("= cpu", "= CPU").replace("f32", "Float32"),
    "a pin without quotes": lambda text: re.sub(r'ort = "(.*?)"', r"ort = \1", text),
    "8k": lambda text: text.replace("8192", "8k"),
}


@pytest.fixture(scope="module")
def clean():
    return attnc.explain(SPECS / "smollm2.kv").data


@pytest.mark.parametrize("change", [*SAVED, *TYPED])
def test_a_spec_plans_the_same(change, clean, tmp_path):
    text = (SPECS / "smollm2.kv").read_text(encoding="utf-8")
    changed = {**SAVED, **TYPED}[change](text)
    assert changed != text
    assert attnc.explain(write(tmp_path, changed, "mes modèles/smollm2.kv")).data == clean


@pytest.mark.parametrize("change", SAVED)
def test_json_reads_the_same(change, tmp_path):
    path = write(tmp_path, SAVED[change]('{\n  "name": "é"\n}\n'), "config.json")
    assert read_json(path) == {"name": "é"}


def test_mistakes(tmp_path, snapshot):
    contents = [
        b"",
        b'{"a": 1,\n "b": [1, 2',
        b'{"a": "caf\xe9"}',
        b"[1, 2]",
        b"version https://git-lfs.github.com/spec/v1",
        b'{"a": ' + b"9" * 5000 + b"}",
        b'{"a": ' + b"[" * 200 + b"]" * 200 + b"}",
        b"[" * 100_000,
    ]
    pairs = [(c[:44], refusal(read_json, write(tmp_path, c, "config.json"))) for c in contents]
    for name in ("absent.json", ".", "config.json/inner.json"):
        pairs.append((name, refusal(read_json, tmp_path / name)))
    snapshot(transcript(pairs))
