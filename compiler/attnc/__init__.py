"""attnc compiles a `.kv` spec to an ONNX decoder and its runtime config.

The names in `__all__` are the whole public API. Everything else may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from attnc._version import __version__

if TYPE_CHECKING:
    from attnc.benchmark.results import Benchmark
    from attnc.commands.bench import bench
    from attnc.commands.calibrate import calibrate
    from attnc.commands.compile import Compiled, compile, compile_all
    from attnc.commands.fmt import fmt
    from attnc.commands.init import init
    from attnc.commands.lock import Bumped, Checked, bump, check, lock
    from attnc.commands.plan import Explanation, explain
    from attnc.commands.probe import probe, skip_list
    from attnc.commands.profile import profile
    from attnc.commands.run import Chat, run
    from attnc.commands.verify import verify
    from attnc.diagnostics import AttncError, Diagnostic
    from attnc.locking.changes import Change
    from attnc.options import Options
    from attnc.runtime.driver import Driver
    from attnc.runtime.probing.findings import Finding, ProbeReport
    from attnc.runtime.profiling.profile import Profile
    from attnc.verification.results import Verification

# Loaded on first use, so that planning a spec never imports ONNX or a runtime.
_MODULES = {
    "Bumped": "commands.lock",
    "Chat": "commands.run",
    "Checked": "commands.lock",
    "bump": "commands.lock",
    "check": "commands.lock",
    "lock": "commands.lock",
    "Change": "locking.changes",
    "probe": "commands.probe",
    "skip_list": "commands.probe",
    "ProbeReport": "runtime.probing.findings",
    "Finding": "runtime.probing.findings",
    "profile": "commands.profile",
    "Profile": "runtime.profiling.profile",
    "AttncError": "diagnostics",
    "Benchmark": "benchmark.results",
    "Compiled": "commands.compile",
    "Diagnostic": "diagnostics",
    "Driver": "runtime.driver",
    "Explanation": "commands.plan",
    "Options": "options",
    "Verification": "verification.results",
    "bench": "commands.bench",
    "calibrate": "commands.calibrate",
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
    "Bumped",
    "Change",
    "Chat",
    "Checked",
    "Compiled",
    "Diagnostic",
    "Driver",
    "Explanation",
    "Finding",
    "Options",
    "ProbeReport",
    "Profile",
    "Verification",
    "__version__",
    "bench",
    "bump",
    "calibrate",
    "check",
    "compile",
    "compile_all",
    "explain",
    "fmt",
    "init",
    "lock",
    "probe",
    "profile",
    "run",
    "skip_list",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'attnc' has no attribute {name!r}")
    value = getattr(import_module(f"attnc.{_MODULES[name]}"), name)
    if not isinstance(value, type):
        value = import_module("attnc.commands.typechecks").checked(value)
    return globals().setdefault(name, value)


def __dir__() -> list[str]:
    return list(__all__)
