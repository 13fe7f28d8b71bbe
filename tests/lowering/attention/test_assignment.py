import pytest

from tests.support.planned import CUDA, masked, ready

RING = "causal and window(64)"


@pytest.mark.parametrize(
    ("mask", "options", "dispatch"),
    [
        ("causal", {"form": "internal"}, "none"),
        ("causal", {}, "kernels"),
        ("causal", {"contrib": True}, "none"),
        ("causal", CUDA, "branch"),
        (RING, {}, "branch"),
        (RING, {**CUDA, "needs": ["graph_capture"]}, "select"),
    ],
    ids=str,
)
def test_how_a_layer_tells_the_phases_apart(tmp_path, mask, options, dispatch):
    assert masked(tmp_path, mask, **options).phases.layers[0].dispatch == dispatch


def test_a_layer_that_borrows_writes_nothing():
    for index, own in ready("gemma4-e2b", contrib=True).phases.layers.items():
        assert {own.decode.write == "none", own.prefill.write == "none"} == {index >= 15}


def test_a_layer_that_attends_for_the_last_token_has_one_query_in_any_step(tmp_path):
    layers = masked(tmp_path).phases.layers
    assert [all(k.single for k in own.prefill.kernels) for own in layers.values()] == [False, True]


def test_text_and_images_have_a_kernel_each(tmp_path):
    mask = "window(64) and (causal or same_block(image))"
    text, images = masked(tmp_path, mask, contrib=True, **CUDA).phases.layers[0].prefill.kernels
    assert text.when.without_blocks and (text.operator, text.window) == ("GroupQueryAttention", 64)
    assert (images.operator, images.keys, images.when) == ("Attention", "tiles", None)
