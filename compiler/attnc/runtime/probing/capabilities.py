"""Probes each capability that the table lists for a provider."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from attnc.emission.single_node import NodeCase, operators_in
from attnc.options import DTYPES
from attnc.runtime.probing.cases import PROBES, Cases
from attnc.runtime.probing.findings import Finding
from attnc.runtime.probing.trial import Trial, attempt
from attnc.targets import kernels
from attnc.targets.table import CAPABILITIES
from attnc.targets.target import Target


def probe_capabilities(target: Target) -> Iterator[Finding]:
    """In the target's dtype, or in every dtype where the table's answer depends on it."""
    for name, capability in CAPABILITIES.items():
        rows = [row for row in capability.rows if row.provider == target.provider]
        if capability.product != "ort" or not rows:
            continue
        if name not in PROBES:
            yield Finding(name, target.expects(name), None, "it depends on the GPU")
        elif all(row.dtypes == DTYPES for row in rows):
            yield _finding(name, name, target)
        else:
            for dtype in DTYPES:
                yield _finding(f"{name} ({dtype})", name, replace(target, dtype=dtype))


def _finding(label: str, name: str, target: Target) -> Finding:
    first, *others = PROBES[name](Cases(target.dtype))
    cases = [first, *(case for case in others if case.opset <= target.highest_opset)]
    trials = (_trial(name, case, target) for case in cases)
    trial = next((trial for trial in trials if trial.outcome != "right"), Trial("right"))
    return Finding(label, target.expects(name), trial.outcome, trial.detail)


def _trial(name: str, case: NodeCase, target: Target) -> Trial:
    # The lowest opset keeps an unrelated gap in a newer one out of the result.
    lowest = target.opset if name == "device_ops" else CAPABILITIES[name].opset
    opset = max(lowest, case.opset)
    if name == "fused_opset_25":
        return _stays_fused(case, opset, target)
    options = {"enable_cuda_graph": "1"} if name == "graph_capture" else {}
    expanded = name == "window_attributes"
    trial = attempt(case, opset, target.provider, provider_options=options, expanded=expanded)
    if trial.outcome == "right" and name == "kernel_log" and not trial.kernels:
        return Trial("error", "no kernel was logged")
    if trial.outcome == "right" and name == "efficient_past":
        return trial if kernels.EFFICIENT in trial.kernels else Trial("slow", "another kernel ran")
    return trial


def _stays_fused(case: NodeCase, opset: int, target: Target) -> Trial:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "optimised.onnx")
        trial = attempt(case, opset, target.provider, save_optimised=file, expanded=True)
        if trial.outcome != "right" or case.op in (operators := operators_in(file)):
            return trial
    return Trial("slow", f"expanded into {len(operators)} nodes")
