from attnc.lowering.skip_norms import SkipNorm
from tests.support.planned import CUDA, instructions, ready


def test_each_residual_sum_joins_its_norm_and_only_the_last_is_not_given():
    fused = instructions(ready("llama3.2", contrib=True, logits="all", **CUDA), SkipNorm)
    assert [each.op.gives_sum for each in fused] == [True] * 31 + [False]


def test_a_layer_norm_is_left_alone():
    assert not instructions(ready("gpt2", contrib=True, **CUDA), SkipNorm)
