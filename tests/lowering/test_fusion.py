import pytest

import attnc
from attnc.commands.plan import plan
from attnc.lowering.program import PackedAttend
from tests.support.masked import largest_error
from tests.support.planned import CUDA, instructions, ready
from tests.support.tiny import tiny


def test_a_kernel_that_parts_the_heads_itself_takes_the_whole_product():
    assert len(instructions(ready("llama3.2", contrib=True, **CUDA), PackedAttend)) == 16
    assert not instructions(ready("llama3.2", contrib=False, **CUDA), PackedAttend)


def test_a_norm_between_the_product_and_attention_rules_it_out():
    assert not instructions(ready("qwen3", contrib=True, **CUDA), PackedAttend)


def test_norms_are_joint_only_where_one_product_has_q_k_and_v():
    assert len(instructions(ready("gemma4", **CUDA), PackedAttend)) == 40
    assert not instructions(ready("gemma4", without=["joint_norms"], **CUDA), PackedAttend)


@pytest.mark.parametrize("name", ["gemma4", "gemma4-e"])
@pytest.mark.parametrize(
    "options",
    [{}, {"form": "internal"}, {"needs": ["graph_capture"]}, {"without": ["top_branch"]}],
    ids=str,
)
def test_joint_norms_give_transformers_logits(tmp_path, name, options):
    model = tiny(name)
    options = {"provider": "cuda", "dtype": "f32", **options}
    assert any(i.op.norms for i in instructions(plan(model.spec, **options), PackedAttend))
    driver = attnc.Driver(
        attnc.compile(model.spec, tmp_path, **options).folder, batch=2, provider="cpu"
    )
    rows, turns = (
        [model.tokens(40, seed) for seed in (0, 1)],
        [[20, 3], [1, 1], [1, 1], [5, 9], [1, 1]],
    )
    assert largest_error(driver, model.logits, rows, turns) < 1e-3
