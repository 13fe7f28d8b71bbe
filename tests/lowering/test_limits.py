import pytest

from tests.support.planned import CUDA, masked


@pytest.mark.parametrize(
    ("mask", "options", "able"),
    [
        ("causal", {}, ["rewind"]),
        ("causal", {"form": "internal"}, ["beams", "rewind"]),
        ("causal and window(64)", {}, []),
        ("causal and window(64)", {"needs": ["rewind"]}, ["rewind"]),
        ("causal and window(64)", CUDA, ["graph_capture"]),
    ],
    ids=str,
)
def test_abilities_follow_the_caches(tmp_path, mask, options, able):
    abilities = masked(tmp_path, mask, **options).abilities
    assert [need for need in ("beams", "rewind", "graph_capture") if not abilities[need]] == able
