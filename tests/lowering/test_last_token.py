from attnc.ir.program import Attend, Linear
from tests.support.planned import instructions, masked, ready


def test_only_what_follows_the_last_write_is_for_the_last_token(tmp_path):
    linears = instructions(masked(tmp_path, without=["fused_projections"]), Linear)
    last = [each.op.weight.name for each in linears if each.last_only]
    assert last == ["layers.1.q.weight", "layers.1.o.weight", "head.weight"]


def test_with_all_logits_nothing_is(tmp_path):
    assert not any(each.last_only for each in instructions(masked(tmp_path, logits="all"), Linear))


def test_layers_that_borrow_need_no_earlier_query():
    attending = instructions(ready("gemma4-e2b"), Attend)
    assert all(each.last_only for each in attending if each.op.layer.lender is not None)
