import pytest

from attnc import manifest
from attnc.ir.program import Attend, Linear
from tests.support.built import built
from tests.support.parity import assert_parity
from tests.support.planned import CUDA, instructions, masked, ready
from tests.support.tiny import tiny


def test_only_what_follows_the_last_write_is_for_the_last_token(tmp_path):
    linears = instructions(masked(tmp_path, without=["fused_projections"]), Linear)
    last = [each.op.weight.name for each in linears if each.last_only]
    assert last == ["layers.1.q.weight", "layers.1.o.weight", "head.weight"]


def test_with_all_logits_nothing_is(tmp_path):
    assert not any(each.last_only for each in instructions(masked(tmp_path, logits="all"), Linear))


@pytest.mark.parametrize("options", [{}, CUDA], ids=["cpu", "cuda"])
def test_layers_that_borrow_need_no_earlier_query(options):
    attending = instructions(ready("gemma4-e2b", **options), Attend)
    assert all(each.last_only for each in attending if each.op.layer.lender is not None)


@pytest.mark.parametrize("without", [(), ("top_branch",)], ids=str)
def test_and_give_transformers_logits_in_the_cuda_layout(without):
    folder = built("gemma4-e", capacity=512, provider="cuda", dtype="f32", without=without)
    assert manifest.read(folder)["plan"]["decisions"]["last_query"]["on"]
    reference, scenarios = tiny("gemma4-e"), ["long prompt", "long second turn", "padded batch"]
    assert_parity(folder, lambda ids, media=None: reference.logits(ids), only=scenarios)
