"""`attnc probe`: is the capability table true of the installed ONNX Runtime?"""

from __future__ import annotations

from attnc.backends.registry import BACKENDS, HOST
from attnc.diagnostics import error
from attnc.options import PROVIDERS, choose
from attnc.runtime.libraries import install_hint, installed_release, is_available
from attnc.runtime.probing.capabilities import probe_capabilities
from attnc.runtime.probing.conformance import expected_failures, run_conformance
from attnc.runtime.probing.findings import ProbeReport
from attnc.targets.target import bare_release


def probe(
    *, provider: str = HOST.provider, ort: str | None = None, conformance: bool = False
) -> ProbeReport:
    """Test the installed ONNX Runtime, and compare the results with the capability table.

    It runs a small numerical test of each capability, or with `conformance` ONNX's own Attention
    and TensorScatter cases. `ort` is the release whose rows to compare with, by default the
    installed one. The report's `ok` is false if anything disagrees.
    """
    installed = installed_release()
    target, warnings = bare_release(choose("provider", provider, PROVIDERS), ort or installed)
    if not is_available(target.provider):
        raise error(
            f"ONNX Runtime {installed} finds no {BACKENDS[target.provider].label} device to probe",
            hint=f"{install_hint(target.provider)}; `--skip-list` needs neither",
        )
    return ProbeReport(
        "conformance" if conformance else "capabilities",
        installed,
        str(target.ort),
        target.provider,
        tuple(run_conformance(target) if conformance else probe_capabilities(target)),
        tuple(warning.message for warning in warnings),
    )


def skip_list(*, provider: str = HOST.provider, ort: str | None = None) -> dict[str, str]:
    """The ONNX conformance cases that a release is expected to fail, each with the reason.

    It runs nothing, and needs ONNX Runtime only to default `ort` to the installed release.
    """
    target, _ = bare_release(choose("provider", provider, PROVIDERS), ort or installed_release())
    return expected_failures(target)
