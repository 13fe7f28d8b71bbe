"""attnc compiles a `.kv` spec to an ONNX decoder and its runtime config.

The names in `__all__` are the whole public API. Everything else may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from attnc._version import __version__

if TYPE_CHECKING:
    from attnc.benchmark.results import Benchmark
    from attnc.commands.bench import bench
    from attnc.commands.compile import Compiled, compile, compile_all
    from attnc.commands.fmt import fmt
    from attnc.commands.init import init
    from attnc.commands.plan import Explanation, explain
    from attnc.commands.run import run
    from attnc.commands.verify import verify
    from attnc.diagnostics import AttncError, Diagnostic
    from attnc.options import Options
    from attnc.runtime.driver import Driver
    from attnc.verification.results import Verification

# Loaded on first use, so that planning a spec never imports ONNX or a runtime.
_HOMES = {
    "AttncError": "diagnostics",
    "Benchmark": "benchmark.results",
    "Compiled": "commands.compile",
    "Diagnostic": "diagnostics",
    "Driver": "runtime.driver",
    "Explanation": "commands.plan",
    "Options": "options",
    "Verification": "verification.results",
    "bench": "commands.bench",
    "compile": "commands.compile",
    "compile_all": "commands.compile",
    "fmt": "commands.fmt",
    "explain": "commands.plan",
    "init": "commands.init",
    "run": "commands.run",
    "verify": "commands.verify",
}

__all__ = [
    "AttncError",
    "Benchmark",
    "Compiled",
    "Diagnostic",
    "Driver",
    "Explanation",
    "Options",
    "Verification",
    "__version__",
    "bench",
    "compile",
    "compile_all",
    "explain",
    "fmt",
    "init",
    "run",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'attnc' has no attribute {name!r}")
    return getattr(import_module(f"attnc.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
