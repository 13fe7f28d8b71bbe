"""Writes docs/capabilities.md from the table."""

from attnc.options import DTYPES
from attnc.targets import table
from attnc.targets.target import bare_release

_OTHERWISE = {"wrong": "**silently wrong**", "nan": "NaN", "error": "an error", "slow": "slower"}

_INTRODUCTION = """\
# Capabilities

<!-- Generated from compiler/attnc/targets/table.toml. To refresh it, run
     pytest tests/targets/test_table.py --update-snapshots -->

What each release of ONNX Runtime (ORT) and onnxruntime-genai can do. Planning asks for these by
name, and so can a spec: `feature fast = supports(causal_nonpad)`. [Pins](pins.md) covers the
commands that use the table and test it.

- A pin is a floor. `supports` holds only if the pinned release and every later one have the
  capability, in the target's provider, dtype and opset.
- A release that loads a graph and computes it wrongly lacks the capability.
- *Measured* rows ran on the PyPI wheels, on x86-64 Linux. *Traced* rows ran on a CUDA wheel
  [without a GPU](cuda.md#tracing-without-a-gpu), so nothing was computed. *Read* rows come from
  source or from the wheels' binaries.
- Paths and #numbers are those of [microsoft/onnxruntime](https://github.com/microsoft/onnxruntime).
"""


def page():
    sections = [
        _INTRODUCTION,
        _section(
            "Releases", ["ORT", "Tested wheel", "Default opset", "Default genai"], _releases()
        ),
        *(_capabilities(f"ORT on {title}", "ort", title.lower()) for title in ("CPU", "CUDA")),
        _capabilities("onnxruntime-genai", "genai", None),
        _section("Operators with a CUDA kernel", ["Operators", "Types", "Needs"], _operators()),
    ]
    return "\n".join(sections)


def _releases():
    for series, release in table.RELEASES.items():
        target, _ = bare_release("cpu", str(series))
        yield series, release.wheel, target.opset, target.genai


def _capabilities(title, product, provider):
    rows = [
        (f"`{c.name}`", c.summary, _releases_of(c, row, provider), *_consequence(row))
        for c in table.CAPABILITIES.values()
        for row in c.rows
        if c.product == product and provider in (None, row.provider)
    ]
    return _section(title, ["Capability", "Meaning", "Releases", "Without it", "Evidence"], rows)


def _releases_of(capability, row, provider):
    span = f"{row.since} to {row.until}" if row.until else f"from {row.since}"
    conditions = [
        *([row.provider] if row.provider != provider else []),
        *(row.dtypes if row.dtypes != DTYPES else ()),
        *(f"opset {opset}" for opset in row.opsets or ()),
        *([f"opset {capability.opset}"] if capability.opset > table.LOWEST_OPSET else []),
    ]
    return (span if row.since else "none") + (f" ({', '.join(conditions)})" if conditions else "")


def _consequence(row):
    always = row.since == table.OLDEST and not row.until
    return "" if always else _OTHERWISE[row.otherwise], f"*{row.basis}*: {row.evidence}"


def _operators():
    for row in table.CUDA_OPERATORS:
        yield ", ".join(row.names), ", ".join(row.types), f"`{row.needs}`"


def _section(title, heading, rows):
    lines = [heading, ["---"] * len(heading), *rows]
    return f"## {title}\n\n" + "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)
