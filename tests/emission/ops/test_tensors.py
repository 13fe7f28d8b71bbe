"""Arithmetic that a runtime, or 16 bits, could get wrong."""

import pytest

from attnc.frontend.load import load
from attnc.verification.numpy_model import NumpyModel
from tests.support.masked import Masked, largest_error, text


def error_with(tmp_path, expression, **options):
    model = Masked(tmp_path)
    spec = model.spec.read_text().replace("let h = rms_norm(x)", f"let h = {expression}")
    model.spec.write_text(spec.replace("N", "rms_norm(x)"))
    reference = NumpyModel(load(model.spec, {}).model, lambda weight: model.weights[weight.name])
    return largest_error(model.driver(**options), reference, [text(6)], [[5], [1]])


@pytest.mark.parametrize(
    "expression", ["N * 1e4 / 7e4", "N / 1e3 * 1e5 / 100", "N * 5e3 * 2e-8 * 1e4"]
)
def test_a_constant_beyond_f16(tmp_path, expression):
    assert error_with(tmp_path, expression, dtype="f16") < 0.05


@pytest.mark.parametrize(
    "expression", ["(N * 1) * (1 / (N * N + 1))", "0 + 1 * N / 1 - 0", "0 - N"]
)
def test_steps_that_do_nothing(tmp_path, expression):
    assert error_with(tmp_path, expression) < 1e-3
