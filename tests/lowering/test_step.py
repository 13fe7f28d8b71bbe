import pytest

from tests.support.planned import CUDA, masked

CAPTURE = {"needs": ["graph_capture"]}


@pytest.mark.parametrize(
    ("options", "checks", "lean"),
    [
        ({}, True, False),
        (CAPTURE, True, False),
        (CUDA, True, True),
        ({**CUDA, "without": ["lean_step"]}, True, False),
        ({**CUDA, "io": "explicit"}, True, False),
        ({**CUDA, **CAPTURE}, False, False),
    ],
    ids=str,
)
def test_what_a_step_checks(tmp_path, options, checks, lean):
    step = masked(tmp_path, **options).step
    assert (step.checks, step.lean) == (checks, lean)


def test_only_a_graph_that_the_engine_can_drive_takes_its_mask(tmp_path):
    assert masked(tmp_path, needs=["engine"]).step.fills_rows
    assert not masked(tmp_path).step.fills_rows
