"""Writes docs/reference/capabilities.md from the table."""

from attnc.options import DTYPES
from attnc.targets import table
from attnc.targets.target import bare_release

_OTHERWISE = {"wrong": " (**wrong**)", "nan": " (NaN)", "error": "", "slow": " (slower)"}

_INTRODUCTION = """\
# Capabilities

<!-- Generated from compiler/attnc/targets/table.toml. To refresh it, run
     pytest tests/test_reference_pages.py --update-snapshots -->

What each release of ONNX Runtime (ORT) and onnxruntime-genai can do. Planning asks for these by
name, and so can a spec: `feature fast = supports(causal_nonpad)`. [Pins](../pins.md) covers the
commands that use it. [The table](../../compiler/attnc/targets/table.toml) has each row's evidence.

- A pin is a floor. `supports` holds only if the pinned release and every later one have the
  capability, in the target's provider, dtype and opset.
- A release that loads a graph and computes it wrongly lacks the capability.
- A release is the first that has the capability. It was measured on the PyPI wheels, on x86-64
  Linux, unless it is marked [*traced*](../cuda.md) or *read*, from source or binaries.
- In brackets is what the other releases do, if not raise an error.
"""


def page():
    sections = [
        _INTRODUCTION,
        _section(
            "Releases", ["ORT", "Tested wheel", "Default opset", "Default genai"], _releases()
        ),
        _capabilities("ONNX Runtime", "ort", {"CPU": "cpu", "CUDA": "cuda"}),
        _capabilities("onnxruntime-genai", "genai", {"Releases": None}),
        _section("Operators with a CUDA kernel", ["Operators", "Types", "Needs"], _operators()),
    ]
    return "\n".join(sections)


def _releases():
    for series, release in table.RELEASES.items():
        target, _ = bare_release("cpu", str(series))
        yield series, release.wheel, target.opset, target.genai


def _capabilities(title, product, columns):
    rows = [
        (f"`{c.name}`", _meaning(c), *(_cell(c, provider) for provider in columns.values()))
        for c in table.CAPABILITIES.values()
        if c.product == product
    ]
    return _section(title, ["Capability", "Meaning", *columns], rows)


def _meaning(capability):
    needs_opset = capability.opset > table.LOWEST_OPSET
    return capability.summary + f" (opset {capability.opset})" * needs_opset


def _cell(capability, provider):
    rows = [row for row in capability.rows if provider in (None, row.provider)]
    return "; ".join(_releases_of(row, provider) for row in rows) or "none"


def _releases_of(row, provider):
    span = f"{row.since} to {row.until}" if row.until else str(row.since or "none")
    conditions = [
        *([row.provider] if row.provider != provider else []),
        *(row.dtypes if row.dtypes != DTYPES else ()),
        *(f"opset {opset}" for opset in row.opsets or ()),
    ]
    always = row.since == table.OLDEST and not row.until
    return (
        f"{', '.join(conditions)}: " * bool(conditions)
        + span
        + f" *{row.basis}*" * (row.basis != "measured")
        + _OTHERWISE[row.otherwise] * (not always)
    )


def _operators():
    for row in table.CUDA_OPERATORS:
        yield ", ".join(row.names), ", ".join(row.types), f"`{row.needs}`"


def _section(title, heading, rows):
    lines = [heading, ["---"] * len(heading), *rows]
    return f"## {title}\n\n" + "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)
