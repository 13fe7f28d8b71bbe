"""The optional runtimes: importing them, and turning their failures into diagnostics."""

from __future__ import annotations

import functools
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib import import_module
from typing import Any

from attnc.backends.registry import BACKENDS
from attnc.diagnostics import AttncError, error
from attnc.options import Provider
from attnc.runtime import telemetry as _telemetry  # noqa: F401

_FAILED_NODE = re.compile(r"Name:'([^']*)' Status Message: ")


def onnxruntime() -> Any:
    ort = _library("onnxruntime")
    preload_problems(ort)
    return ort


def genai() -> Any:
    onnxruntime()  # genai needs the same GPU libraries, and does not look for them
    return _library("onnxruntime_genai")


@functools.cache
def preload_problems(ort: Any) -> tuple[str, ...]:
    """Has a GPU build load NVIDIA's libraries from their pip packages, which are on no path."""
    with redirect_stdout(io.StringIO()) as printed:
        ort.preload_dlls(msvc=False)
    return tuple(line for line in printed.getvalue().splitlines() if line.startswith("Failed"))


def installed_release() -> str:
    """ONNX Runtime's, without the suffix that nightly and vendor builds add."""
    version: str = onnxruntime().__version__
    return re.sub(r"^(\d+\.\d+\.\d+).*", r"\1", version)


def is_available(provider: Provider) -> bool:
    """Whether ONNX Runtime has the provider, and the provider a device."""
    ort = onnxruntime()
    if BACKENDS[provider].execution_provider not in ort.get_available_providers():
        return False
    try:
        ort.OrtValue.ortvalue_from_shape_and_type([1], 1, provider, 0)
    except Exception:
        return False
    return True


def install_hint(provider: Provider) -> str:
    return f"install `attnc[{provider}]` on a machine with a GPU"


@contextmanager
def reporting(what: str, hint: str | None = None) -> Iterator[None]:
    """Report a runtime's failure as `what`, with the name of the node that raised it."""
    try:
        yield
    except AttncError:
        raise
    except Exception as failure:  # ONNX Runtime's exception types share no narrower base
        text = str(failure).strip()
        nodes = list(_FAILED_NODE.finditer(text))
        if not nodes:
            raise error(what, hint=hint, notes=[text]) from failure
        innermost = nodes[-1]
        cause = text[innermost.end() :]
        raise error(f"{what}: {innermost[1]}", hint=hint, notes=[cause]) from failure


def _library(module: str) -> Any:
    try:
        return import_module(module)
    except ImportError as failure:
        name = module.replace("_", "-")
        absent = isinstance(failure, ModuleNotFoundError) and failure.name == module
        raise error(
            f"{name} is not installed" if absent else f"{name} does not load: {failure}",
            hint="install `attnc[cpu]`, or `attnc[cuda]` for a GPU",
        ) from failure
