"""transformers switches LongRoPE's factors at the original length. A cached model cannot."""

import numpy as np
import pytest

import attnc
from attnc.commands.plan import plan
from attnc.runtime.genai_session import GenaiSession
from tests.support.tiny import make

ORIGINAL = 8


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("longrope") / "phi"
    return make("phi4", folder, original_max_position_embeddings=ORIGINAL)


def errors_by_length(model, session, ids):
    """A prompt of six, then a token a step, each against a pass over the whole sequence."""
    found = {}
    for end in range(6, len(ids) + 1):
        ours = session.step([ids[0 if end == 6 else end - 1 : end]])[0]
        found[end] = np.abs(ours - model.logits(ids[:end])[-1]).max()
    return found


def test_short_factors_are_right_up_to_the_original_length_and_stop_there(model, tmp_path):
    compiled = attnc.compile(model.spec, tmp_path)
    assert plan(model.spec).capacity == ORIGINAL
    session = GenaiSession(compiled.folder, threads=1)
    assert max(errors_by_length(model, session, model.tokens(ORIGINAL)).values()) < 1e-3
    with pytest.raises(attnc.AttncError):
        session.step([model.tokens(1)])


def test_a_capacity_across_the_switch_is_refused(model):
    with pytest.raises(attnc.AttncError, match="RoPE"):
        attnc.explain(model.spec, capacity=ORIGINAL + 1)


def test_long_factors_match_transformers_only_beyond_the_original_length(model, tmp_path):
    spec = tmp_path / "long.kv"
    spec.write_text(model.spec.read_text().replace("always_long = false", "always_long = true"))
    compiled = attnc.compile(spec, tmp_path / "out", weights=model.folder, capacity=32)
    found = errors_by_length(model, GenaiSession(compiled.folder, threads=1), model.tokens(12))
    assert all(e < 1e-3 if end > ORIGINAL else e > 0.1 for end, e in found.items()), found


def test_a_list_of_the_wrong_length_is_refused(model, tmp_path, refused):
    spec = tmp_path / "wrong.kv"
    spec.write_text(model.spec.read_text().replace("short = [", "short = [1, "))
    with refused():
        attnc.explain(spec)
