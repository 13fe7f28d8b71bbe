"""The probe on the installed release. Older rows of the table stand in for a wrong table."""

import json

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import attnc
from attnc.runtime.libraries import is_available
from attnc.runtime.probing.cases import PROBES, Cases
from attnc.runtime.probing.findings import Finding, ProbeReport
from attnc.runtime.probing.models import model_for
from tests.support.built import command


@pytest.mark.parametrize("flags", [[], ["--conformance"]])
def test_the_installed_release_agrees_with_the_table(flags, capfd):
    status, out, err = command(capfd, "probe", "--json", *flags)
    report = json.loads(out)
    assert (status, report["ok"], err) == (0, True, "")
    assert sum(finding["observed"] == "right" for finding in report["findings"]) > 25


def test_a_table_that_disagrees_fails(capsys):
    status, out, _ = command(capsys, "probe", "--ort", "1.27")
    assert status == 1 and "! causal_nonpad" in out and "! softcap_mask" not in out


def test_conformance_reports_new_failures_and_stale_skips(capsys):
    status, out, _ = command(capsys, "probe", "--conformance", "--ort", "1.23")
    assert status == 1
    assert "stale skip        test_tensorscatter:" in out
    assert "new failure       test_attention_4d_with_past_and_present_qk_matmul_bias_3d_mask" in out


@pytest.mark.parametrize(
    "name", ["nonpad", "causal_nonpad", "softcap_mask", "masked_row_zero", "window_attributes"]
)
def test_the_oracle_agrees_with_onnx(name):
    for case in PROBES[name](Cases("f32")):
        model = model_for(case, 25)
        results = ReferenceEvaluator(model.serialised).run(None, model.feeds)
        for got, right in zip(results, model.expected.values(), strict=True):
            np.testing.assert_allclose(got, right, atol=1e-5)


def test_the_cuda_skip_list_has_the_mode_3_cases(capsys):
    arguments = "probe", "--conformance", "--skip-list", "--provider", "cuda", "--ort", "1.28"
    status, out, _ = command(capsys, *arguments)
    reasons = dict(line.split("  # ") for line in out.splitlines())
    assert status == 0 and reasons == attnc.skip_list(provider="cuda", ort="1.28")
    assert "scores_softmax" in reasons["test_attention_24_fullymasked_qk_matmul_output_mode3_zero"]
    assert "test_attention_4d_with_qk_matmul" not in reasons
    assert "test_attention_4d_causal_bf16" not in reasons


def test_a_skip_retires_with_the_release_that_mends_it():
    case = "test_attention_4d_causal_nonpad_continued_prefill"
    assert "causal_nonpad" in attnc.skip_list(ort="1.27")[case]
    assert case not in attnc.skip_list(ort="1.28")


def test_how_a_report_reads(snapshot):
    findings = (
        Finding("fine", True, "right"),
        Finding("known", False, "error", "no kernel", "it is lacking"),
        Finding("broken", True, "wrong", "gives 1 for 0"),
        Finding("mended", False, "right", "", "it is lacking"),
    )
    reports = (
        ProbeReport(kind, "1.40.0", "1.32", "cpu", findings, ("a note",))
        for kind in ("capabilities", "conformance")
    )
    snapshot("\n\n".join(map(str, reports)))


@pytest.mark.skipif(is_available("cuda"), reason="there is a GPU")
def test_cuda_without_a_gpu(snapshot):
    with pytest.raises(attnc.AttncError) as raised:
        attnc.probe(provider="cuda")
    snapshot(str(raised.value).replace(attnc.probe().installed, "X"))
