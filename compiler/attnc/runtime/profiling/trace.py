"""ONNX Runtime's profile, as the nodes that ran in each step."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from attnc.backends.registry import HOST

_SUFFIX = "_kernel_time"


@dataclass(frozen=True)
class Ran:
    """One run of one node. An If or a Loop is not charged for the nodes inside it."""

    name: str
    op: str
    on_cpu: bool
    microseconds: int
    outputs: tuple[tuple[int, ...], ...]


def read_steps(file: Path) -> list[list[Ran]]:
    events = json.loads(file.read_text(encoding="utf-8"), strict=False)
    steps: list[list[Ran]] = []
    nodes = []
    for event in events:  # in the order in which they ended
        if event["cat"] == "Node" and event["name"].endswith(_SUFFIX):
            nodes.append(event)
        elif event["name"] == "model_run":
            steps.append(list(_own_times(nodes)))
            nodes = []
    return steps


def _own_times(events: Sequence[Any]) -> Iterator[Ran]:
    unclaimed: list[Any] = []
    for event in events:
        ran, inside = _ran(event), 0
        while ran.op in ("If", "Loop") and unclaimed and unclaimed[-1]["ts"] > event["ts"]:
            inside += unclaimed.pop()["dur"]
        unclaimed.append(event)
        yield replace(ran, microseconds=max(ran.microseconds - inside, 0))


def _ran(event: Any) -> Ran:
    details = event["args"]
    typed = details.get("output_type_shape", ())
    return Ran(
        event["name"].removesuffix(_SUFFIX),
        details["op_name"],
        details["provider"] == HOST.execution_provider,
        event["dur"],
        tuple(tuple(shape) for output in typed for shape in output.values()),
    )
