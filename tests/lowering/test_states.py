import pytest

from tests.support.planned import masked


@pytest.mark.parametrize(
    ("mask", "options", "expected"),
    [
        ("causal", {}, ("scatter", 1024, 1024, True)),
        ("causal", {"form": "internal"}, ("append", 1024, 1024, True)),
        ("causal and window(64)", {}, ("ring", 64, 64, True)),
        ("causal and (window(60) or first(4))", {}, ("ring", 64, 64, True)),
        ("causal and window(64)", {"form": "gqa"}, ("ring", 80, 64, False)),
    ],
    ids=str,
)
def test_a_cache_s_update_slots_and_reach(tmp_path, mask, options, expected):
    state = masked(tmp_path, mask, **options).states[0]
    assert (state.update, state.shape[1], state.reach, state.rewindable) == expected
