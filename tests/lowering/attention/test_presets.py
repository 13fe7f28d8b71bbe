import pytest

from attnc.lowering.attention.groups import RULES
from tests.support.planned import CUDA, masked

BARE = {"without": [rule.name for rule in RULES]}


@pytest.mark.parametrize(
    ("form", "write", "operator", "has_mask"),
    [
        ("internal", "kernel", "Attention", True),
        ("external", "scatter", "Attention", True),
        ("maskless", "scatter", "Attention", False),
        ("gqa", "kernel", "GroupQueryAttention", False),
    ],
)
def test_a_form_is_a_set_of_parts(tmp_path, form, write, operator, has_mask):
    parts = masked(tmp_path, form=form, **BARE).phases.layers[0].prefill
    (kernel,) = parts.kernels
    assert (parts.write, kernel.keys) == (write, "all")
    assert (kernel.operator, kernel.masked) == (operator, has_mask)


@pytest.mark.parametrize(("options", "keys"), [({}, "sliced"), (CUDA, "tiles")])
def test_one_query_reads_a_ring_as_it_lies_and_several_in_order(tmp_path, options, keys):
    own = masked(tmp_path, "causal and window(64)", **BARE, **options).phases.layers[0]
    assert own.decode.write == own.prefill.write == "ring"
    assert [k.keys for k in (*own.decode.kernels, *own.prefill.kernels)] == ["all", keys]
