import itertools

import numpy as np
import pytest

from attnc.runtime.sequences import Ring, Rules, SequenceState
from attnc.verification.comparison import Comparison
from attnc.verification.scenarios import Subject, scenarios

MEDIA = {"hidden": 4, "image_token": 1, "patch_width": 3, "audio_token": 2, "samples_per_token": 2}


@pytest.mark.parametrize("capacity", [1, 2, 5, 9, 17, 30, 64, 200])
def test_every_scenario_is_legal_at_any_capacity(capacity):
    for window, prefix, tail in itertools.product([0, 1, 2, 8, 63], [0, 4], [0, 32]):
        if prefix > capacity:
            continue
        windows = (window,) if window else ()
        subject = Subject(
            50, capacity, windows, frozenset({1, 2}), prefix=prefix, media=MEDIA, tail=tail
        )
        rings = tuple(Ring(w, w) for w in windows)
        rules = Rules(50, capacity, rings, (frozenset({1}),), prefix)
        for scenario in scenarios(subject):
            sequences = SequenceState(rules, len(scenario.steps[0].rows))
            for step in scenario.steps:
                if step.rewind is not None:
                    sequences.rewind(step.rewind)
                sequences.begin(max(map(len, sequences.checked(step.rows))))
                sequences.finish(step.rows)


def test_lengths_follow_a_window_of_a_real_size():
    found = {s.name: s.steps for s in scenarios(Subject(50, 8192, (1024,), media=MEDIA))}
    sizes = {name: [len(step.rows[0]) for step in steps] for name, steps in found.items()}
    assert sizes["lengths around the window"][::3] == [1023, 1024, 1025]
    assert sizes["decode past the window"][0] < 1023 < 1040 < sum(sizes["decode past the window"])
    assert max(sizes["long second turn"][1:]) > 3 * 1024
    assert found["adjacent images"][0].media["pixel_values"].shape[1] > 1024


def test_measures():
    want = np.log([[0.5, 0.25, 0.25], [0.2, 0.7, 0.1]])
    got = np.log([[0.25, 0.5, 0.25], [0.2, 0.7, 0.1]])
    assert Comparison(got, want).error == pytest.approx(np.log(2))
    assert Comparison(got + 5, want).divergence == pytest.approx(np.log(2) / 8)
    assert Comparison(got, want).agreement == 0.5
    got[1, 1] = np.nan
    assert Comparison(got, want).error == Comparison(got, want).divergence == np.inf
