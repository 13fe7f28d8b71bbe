"""The GPU and the libraries that a run used, for a report."""

from __future__ import annotations

import platform
import re
import subprocess
from importlib import metadata

from attnc._version import __version__
from attnc.runtime.libraries import onnxruntime

_LIBRARIES = re.compile(r"onnxruntime|nvidia.(cuda.runtime|cublas|cudnn)", re.IGNORECASE)


def describe() -> dict[str, str]:
    """It names no user, host or path, so it can be shared as it is."""
    gpus = _ask("name", "memory.total", "compute_cap", "driver_version")
    shown = (f"{name}, {memory} MiB, SM {sm}, driver {driver}" for name, memory, sm, driver in gpus)
    installed = {each.name or "": each.version for each in metadata.distributions()}
    libraries = sorted(f"{n} {v}" for n, v in installed.items() if _LIBRARIES.match(n))
    ort = onnxruntime()
    return {
        "GPU": "; ".join(shown) or "unknown, as nvidia-smi gave no answer",
        "system": f"{platform.system()} {platform.machine()}, Python {platform.python_version()}",
        "attnc": __version__,
        "ONNX Runtime": f"{ort.__version__}, built for CUDA {getattr(ort, 'cuda_version', '?')}",
        "packages": ", ".join(libraries),
    }


def device_memory() -> int | None:
    """Bytes in use on all the GPUs, by any process."""
    used = [fields[0] for fields in _ask("memory.used")]
    return sum(map(int, used)) << 20 if used and all(map(str.isdigit, used)) else None


def _ask(*fields: str) -> list[list[str]]:
    command = ["nvidia-smi", f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, check=True, timeout=30)
    except (OSError, subprocess.SubprocessError):
        return []
    rows = (line.rsplit(", ", len(fields) - 1) for line in answer.stdout.splitlines())
    return [row for row in rows if len(row) == len(fields)]
