import pytest

from tests.support.planned import CUDA, masked


@pytest.mark.parametrize(
    ("mask", "fields", "options", "prefill", "decode"),
    [
        ("causal", "", {}, "Flash", "Flash"),
        ("causal", "bias = alibi(4)", {}, "memory-efficient", "unfused"),
        ("causal and window(64)", "", {}, "memory-efficient", "Flash"),
        ("causal and window(64)", "", {"contrib": True}, "Flash", "Flash"),
        ("causal", "scores = raw", {}, "unfused", "unfused"),
    ],
    ids=str,
)
def test_each_phase_on_cuda(tmp_path, mask, fields, options, prefill, decode):
    own = masked(tmp_path, mask, fields, **CUDA, **options).phases.layers[0]
    assert (own.prefill.predicted.kernel, own.decode.predicted.kernel) == (prefill, decode)
