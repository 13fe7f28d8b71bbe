import ast
import re
from pathlib import Path

import pytest

from attnc.emission.guard import CHECKS
from attnc.runtime.probing.cases import PROBES
from attnc.targets import table

ROOT = Path(__file__).parents[2]
ROWS = [(c, row) for c in table.CAPABILITIES.values() for row in c.rows]


def test_every_row_names_known_releases_and_has_evidence():
    for capability, row in ROWS:
        known = table.RELEASES if capability.product == "ort" else table.GENAI_RELEASES
        assert {row.since, row.until} <= {None, *known}, capability.name
        assert row.evidence and row.basis in ("measured", "traced", "read"), capability.name
        assert row.otherwise in ("wrong", "nan", "error", "slow"), capability.name
        assert row.provider != "cuda" or row.basis != "measured", "no GPU has run this"


def test_every_measured_ort_row_has_a_probe():
    measured = {c.name for c, row in ROWS if c.product == "ort" and row.basis == "measured"}
    assert measured <= set(PROBES) <= set(table.NAMES)


def test_every_silent_fault_that_a_plan_can_rely_on_has_a_guard():
    silent = (c for c, row in ROWS if row.otherwise == "wrong" and row.floor)
    assert {c.name for c in silent if c.product == "ort"} == set(CHECKS)  # no graph sees genai


def version_comparisons(source):
    """Lines that order a pin or an opset, match one with a literal, or parse a version."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and node.attr in ("reaches", "series"):
            yield node.lineno
        elif isinstance(node, ast.ImportFrom) and "targets" in (node.module or ""):
            if {alias.name for alias in node.names} & {"Version", "RELEASES", "GENAI_RELEASES"}:
                yield node.lineno
        elif isinstance(node, ast.Compare):
            sides = [ast.unparse(side) for side in (node.left, *node.comparators)]
            pin = any(re.search(r"\.(ort|genai)\b(?!\()|__version__", side) for side in sides)
            ordered = any(isinstance(op, ast.Lt | ast.LtE | ast.Gt | ast.GtE) for op in node.ops)
            literal = any(re.fullmatch(r"'[01]\.\d\d(\.\d+)?'", side) for side in sides)
            opset = any(side.endswith("opset") for side in sides) and any(map(str.isdigit, sides))
            if (pin and ordered) or literal or opset:
                yield node.lineno


@pytest.mark.parametrize(
    "line",
    [
        "target.ort >= other",
        "str(plan.target.genai) == '0.16.0'",
        "target.opset < 24",
        "onnxruntime().__version__ < needed",
        "target.ort.reaches(other)",
        "from attnc.targets.target import Version",
    ],
)
def test_a_version_comparison_is_noticed(line):
    assert list(version_comparisons(line)) == [1]


def test_no_code_outside_targets_compares_versions():
    package = ROOT / "compiler/attnc"
    found = [
        f"{file.relative_to(ROOT)}:{line}"
        for file in package.rglob("*.py")
        if file.parent != package / "targets"
        for line in version_comparisons(file.read_text(encoding="utf-8"))
    ]
    assert not found
