"""The table against each real CPU release."""

import pytest

import attnc
from tests.releases.installed import PINS, needs_releases, on_cpu, wheel

pytestmark = needs_releases


@pytest.mark.parametrize("conformance", [False, True], ids=["capabilities", "conformance"])
@pytest.mark.parametrize("pin", PINS)
def test_the_release_agrees_with_the_table(pin, conformance):
    report = on_cpu(pin)(attnc.probe, conformance=conformance)
    assert report.installed == report.compared_with == wheel(pin)
    assert report.ok, str(report)
    assert all(finding.observed for finding in report.findings)
