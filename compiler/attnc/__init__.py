"""attnc compiles a `.kv` spec to an ONNX decoder and its runtime config.

The names in `__all__` are the whole public API. Everything else may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from attnc._version import __version__

if TYPE_CHECKING:
    from attnc.commands.compile import Compiled, compile, compile_all
    from attnc.diagnostics import AttncError, Diagnostic
    from attnc.options import Options
    from attnc.runtime.driver import Driver

# Loaded on first use, so that planning a spec never imports ONNX or a runtime.
_HOMES = {
    "Compiled": "commands.compile",
    "compile": "commands.compile",
    "compile_all": "commands.compile",
    "AttncError": "diagnostics",
    "Diagnostic": "diagnostics",
    "Driver": "runtime.driver",
    "Options": "options",
}

__all__ = [
    "AttncError",
    "Compiled",
    "Diagnostic",
    "Driver",
    "Options",
    "__version__",
    "compile",
    "compile_all",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'attnc' has no attribute {name!r}")
    return getattr(import_module(f"attnc.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
