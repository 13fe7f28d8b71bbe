"""Probes each capability that the table lists for a provider."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from attnc.backends import kernels
from attnc.backends.registry import BACKENDS
from attnc.options import DTYPES
from attnc.runtime.probing.cases import PROBES, Cases
from attnc.runtime.probing.findings import Finding
from attnc.runtime.probing.models import NodeCase, operators_in
from attnc.runtime.probing.runner import ProbeResult, attempt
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
    results = (_probe_case(name, case, target) for case in cases)
    result = next((result for result in results if result.outcome != "right"), ProbeResult("right"))
    return Finding(label, target.expects(name), result.outcome, result.detail)


def _probe_case(name: str, case: NodeCase, target: Target) -> ProbeResult:
    # The lowest opset keeps an unrelated gap in a newer one out of the result.
    lowest = target.opset if name == "device_ops" else CAPABILITIES[name].opset
    opset = max(lowest, case.opset)
    if name == "fused_opset_25":
        return _stays_fused(case, opset, target)
    capture = BACKENDS[target.provider].capture_option
    options = {capture: "1"} if capture and name == "graph_capture" else {}
    expanded = name == "window_attributes"
    result = attempt(case, opset, target.provider, provider_options=options, expanded=expanded)
    if result.outcome == "right" and name == "kernel_log" and not result.kernels:
        return ProbeResult("error", "no kernel was logged")
    if result.outcome == "right" and name == "efficient_past":
        return (
            result
            if kernels.EFFICIENT in result.kernels
            else ProbeResult("slow", "another kernel ran")
        )
    return result


def _stays_fused(case: NodeCase, opset: int, target: Target) -> ProbeResult:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        file = Path(folder, "optimised.onnx")
        result = attempt(case, opset, target.provider, save_optimised=file, expanded=True)
        if result.outcome != "right" or case.op in (operators := operators_in(file)):
            return result
    return ProbeResult("slow", f"expanded into {len(operators)} nodes")
