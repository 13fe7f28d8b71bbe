"""Sampling, against the processors of transformers."""

import numpy as np
import pytest

from attnc.runtime.chat.sampling import Sampling


@pytest.mark.parametrize("settings", [(0.7, 0, 1.0, 1.0), (1.5, 5, 1.0, 1.4), (2.0, 9, 0.6, 1.2)])
def test_sampling_draws_from_transformers_distribution(settings):
    import torch
    import transformers as hf

    temperature, top_k, top_p, penalty = settings
    random, held = np.random.default_rng(0), [0, 3, 3, 7, 11]
    logits = random.normal(0, 2, 16).astype(np.float32)
    steps = [hf.RepetitionPenaltyLogitsProcessor(penalty), hf.TemperatureLogitsWarper(temperature)]
    steps += [hf.TopKLogitsWarper(top_k or 16), hf.TopPLogitsWarper(top_p)]
    scores = hf.LogitsProcessorList(steps)(torch.tensor([held]), torch.tensor(logits)[None])
    want = scores.softmax(-1)[0].numpy()
    drawn = [Sampling(*settings).choose(logits, held, random) for _ in range(4000)]
    shares = np.bincount(drawn, minlength=16) / len(drawn)
    np.testing.assert_allclose(shares, want, atol=0.025)
    assert not shares[want == 0].any()
