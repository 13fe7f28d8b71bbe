from attnc.lowering.program import PackedAttend
from tests.support.planned import CUDA, instructions, ready


def test_a_kernel_that_parts_the_heads_itself_takes_the_whole_product():
    assert len(instructions(ready("llama3.2", contrib=True, **CUDA), PackedAttend)) == 16
    assert not instructions(ready("llama3.2", contrib=False, **CUDA), PackedAttend)


def test_a_norm_between_the_product_and_attention_rules_it_out():
    assert not instructions(ready("qwen3", contrib=True, **CUDA), PackedAttend)
