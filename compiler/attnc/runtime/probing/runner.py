"""Runs one node on the installed runtime, and judges what comes out."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from attnc.backends.registry import BACKENDS
from attnc.options import Provider
from attnc.runtime.libraries import onnxruntime
from attnc.runtime.probing.models import Array, NodeCase, NodeModel, model_for
from attnc.runtime.profiling import native_log

Outcome = Literal["right", "wrong", "error", "slow"]

_PREAMBLE = re.compile(r"^.*(Status Message: |was false\. | : [A-Z_]{4,} : )", re.DOTALL)


@dataclass(frozen=True)
class ProbeResult:
    outcome: Outcome
    detail: str = ""
    kernels: tuple[str, ...] = ()


def attempt(
    case: NodeCase,
    opset: int,
    provider: Provider,
    *,
    provider_options: Mapping[str, str] | None = None,
    save_optimised: Path | None = None,
    expanded: bool = False,
) -> ProbeResult:
    """A node that is `expanded` into its function body may have parts that run on the CPU."""
    windowed = {"left_window_size", "right_window_size"} & set(case.attributes)
    if windowed and BACKENDS[provider].separate_device:
        return ProbeResult("error", "not run, as ORT's expansion of a window crashes the process")
    model = model_for(case, opset)
    try:
        with native_log.captured(native_log.VERBOSE) as log:
            session = _session(model, provider, provider_options or {}, save_optimised, expanded)
            results = _run(session, model, provider)
    except Exception as failure:  # ONNX Runtime's exception types share no narrower base
        return ProbeResult("error", " ".join(_PREAMBLE.sub("", str(failure)).split())[:120])
    faults = (_fault(results[name], right, case) for name, right in model.expected.items())
    fault = next(filter(None, faults), "")
    return ProbeResult("wrong" if fault else "right", fault, tuple(log.attention_kernels))


def _session(
    model: NodeModel,
    provider: Provider,
    provider_options: Mapping[str, str],
    save: Path | None,
    expanded: bool,
) -> Any:
    ort = onnxruntime()
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = native_log.FATAL
    options.optimized_model_filepath = str(save or "")
    backend = BACKENDS[provider]
    if backend.separate_device:
        # Otherwise a missing kernel would pass on the CPU.
        options.add_session_config_entry("session.disable_cpu_ep_fallback", str(int(not expanded)))
    providers = [(backend.execution_provider, {**backend.provider_options, **provider_options})]
    session = ort.InferenceSession(model.serialised, options, providers, enable_fallback=False)
    session.disable_fallback()
    return session


def _run(session: Any, model: NodeModel, provider: Provider) -> dict[str, Array]:
    """With every tensor bound on the device, as sharing a buffer and graph capture require."""
    arrays = {name: array.copy() for name, array in model.feeds.items()}
    arrays |= {name: np.ones_like(array, order="C") for name, array in model.expected.items()}
    values = {name: _placed(array, provider) for name, array in arrays.items()}
    outputs = {name: values[model.in_place.get(name, name)] for name in model.expected}
    binding = session.io_binding()
    for name in model.feeds:
        binding.bind_ortvalue_input(name, values[name])
    for name, value in outputs.items():
        binding.bind_ortvalue_output(name, value)
    session.run_with_iobinding(binding)
    binding.synchronize_outputs()
    return {name: np.array(value.numpy()) for name, value in outputs.items()}


def _placed(array: Array, provider: Provider) -> Any:
    value = onnxruntime().OrtValue
    if array.size:
        return value.ortvalue_from_numpy(array, provider, 0)
    # As genai makes it: with a null address, where NumPy's has a real one.
    return value.ortvalue_from_shape_and_type(array.shape, array.dtype.type, provider, 0)


def _fault(got: Array, right: Array, case: NodeCase) -> str:
    got, right = got.astype(np.float64), right.astype(np.float64)
    far = ~np.isclose(got, right, rtol=case.rtol, atol=case.atol) & ~np.isnan(right)
    if not far.any():
        return ""
    worst = np.argmax(np.abs(got[far] - right[far]))
    return f"gives {got[far][worst]:.4g} for {right[far][worst]:.4g}"
