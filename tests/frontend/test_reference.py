"""docs/reference/language.md is true."""

import re
from pathlib import Path

import pytest

import attnc
from attnc import limits
from attnc.frontend.blocks.keywords import FIELDS
from attnc.frontend.builtins.registry import BUILTINS
from attnc.frontend.load import load
from attnc.frontend.values import Builtin
from tests.support.kv import write

ROOT = Path(__file__).resolve().parents[2]
PAGE = (ROOT / "docs/reference/language.md").read_text(encoding="utf-8")
EXAMPLES = re.findall(r"```kv\n(.*?)```", PAGE, re.DOTALL)


@pytest.mark.parametrize("number", range(len(EXAMPLES)))
def test_example(number, tmp_path):
    path = write(tmp_path, EXAMPLES[number])
    assert attnc.fmt(path, check=True) == []
    for target in load(path, {}).target_names:
        assert attnc.explain(path, target=target).data["groups"]
    verdict = attnc.verify(path, shrink=True)
    assert verdict.passed, str(verdict)


def test_built_ins_have_the_documented_signatures():
    for name, value in BUILTINS.items():
        if not isinstance(value, Builtin) or value.parameters is None:
            assert re.search(rf"`{name}[`(]", PAGE), name
            continue
        pattern = ", ".join(
            f"{parameter} = ([^,)]+)" if parameter in value.defaults else parameter
            for parameter in value.parameters
        )
        written = re.search(rf"`{name}\({pattern}\)`", PAGE)
        assert written, name
        constants = {"true": True, "false": False, "none": None, "[]": (), '"experts"': "experts"}
        defaults = [constants[t] if t in constants else float(t) for t in written.groups()]
        assert defaults == list(value.defaults.values()), name


def test_every_field_is_documented():
    table = PAGE.split("## Blocks")[1].split("\n\n")[1]
    documented = [re.findall(r"`(\w+)`", row.split("|")[2]) for row in table.splitlines()]
    assert sorted(name for row in documented for name in row) == sorted(
        name for fields in FIELDS.values() for name in fields
    )


def test_the_limits_are_the_documented_ones():
    written = re.findall(r"\| ([0-9,]+) \|$", PAGE.split("## Limits")[1], re.MULTILINE)
    actual = [value for name, value in vars(limits).items() if name.isupper() and value < 2**31]
    assert [int(number.replace(",", "")) for number in written] == actual
