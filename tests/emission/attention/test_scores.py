import numpy as np
import pytest

from attnc.runtime.genai_session import GenaiSession
from attnc.verification.numpy_rows import rotated
from tests.support.masked import HEADS, Masked, largest_error, text

TOKENS = text(12)
CAP = 1.5


def expected_scores(model):
    """The first layer's scores at each stage, worked out here from the weights."""
    x = model.weights["embed.weight"][TOKENS]
    x = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)

    def heads(name):
        rows = x @ model.weights[f"layers.0.{name}.weight"].T
        return rotated(rows.reshape(12, -1, 16).swapaxes(0, 1), model.model.groups[0].rope)

    raw = heads("q") @ heads("k").repeat(2, axis=0).swapaxes(1, 2) / 4
    q, k = np.indices((12, 12))
    capped = CAP * np.tanh(raw / CAP)
    hidden = np.where((k <= q) & (q - k < 4), capped + (k - q) / 4, -np.inf)
    weights = np.exp(hidden) / np.exp(hidden).sum(-1, keepdims=True)
    return {"raw": raw, "capped": capped, "masked": hidden, "softmax": weights}


@pytest.mark.parametrize("stage", ["raw", "capped", "masked", "softmax"])
@pytest.mark.parametrize(
    "options", [{}, {"form": "internal"}, {"provider": "cuda"}, {"ort": "1.25"}], ids=str
)
def test_scores_at_each_stage(tmp_path, stage, options):
    fields = f"scores = {stage}, softcap = {CAP}, bias = (k - q) / 4"
    model = Masked(tmp_path, "causal and window(4)", fields)
    driver, expected = model.driver(**options), expected_scores(model)[stage]
    for start, stop in [(0, 7), (7, 11), (11, 12)]:
        logits = driver.step([TOKENS[start:stop]])
        scores = driver.output("scores.0")
        assert scores.shape[:3] == (1, HEADS, stop - start)
        np.testing.assert_allclose(
            scores[0, :, :, :stop], expected[:, start:stop, :stop], atol=1e-4
        )
        np.testing.assert_allclose(logits[0], model.reference(TOKENS)[stop - 1], atol=1e-3)


def test_genai_drives_a_model_that_gives_scores(tmp_path):
    model = Masked(tmp_path, "causal and window(4)", "scores = softmax")
    session = GenaiSession(model.compile(), threads=1)
    assert largest_error(session, model.reference, [TOKENS], [[9], [1], [2]]) < 1e-3
    np.testing.assert_allclose(session.output("scores.1").sum(-1), 1, atol=1e-5)
