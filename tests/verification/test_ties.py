"""16-bit experts are held to the largest error, wherever rounding cannot choose others."""

import pytest

import attnc
from attnc.runtime.genai_session import GenaiSession
from tests.support.built import built
from tests.support.configs.experts import CONFIGS


def test_one_bad_position_fails(monkeypatch):
    folder, step = built("mixtral", dtype="f16"), GenaiSession.step
    assert attnc.verify(folder, record=False).passed

    def faulty(session, rows, media=None):
        logits = step(session, rows, media)
        return logits * 1.15 if session.lengths == (20,) else logits

    monkeypatch.setattr(GenaiSession, "step", faulty)
    outcomes = {outcome.scenario: outcome for outcome in attnc.verify(folder).outcomes}
    assert outcomes["near ties"].passed and not outcomes["decode past the window"].passed


@pytest.mark.matrix
@pytest.mark.parametrize("name", CONFIGS)
def test_a_right_model_passes_and_many_positions_are_compared(name):
    result = attnc.verify(built(name, dtype="f16"), record=False)
    assert result.passed, str(result)
    exact = [outcome for outcome in result.outcomes if outcome.runtime == "genai"]
    assert sum(o.positions for o in exact if o.scenario not in ("near ties", "prompt ids")) >= 50


@pytest.mark.matrix
@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "gemma4-26b", "phimoe"])
def test_right_four_bit_experts_pass(name):
    result = attnc.verify(built(name, quant="int4"), record=False, reference="numpy")
    assert result.passed, str(result)
