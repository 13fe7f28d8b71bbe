from attnc.frontend.load import load
from attnc.lowering.layouts import BrowserLayout
from attnc.lowering.pipeline import make_plan
from attnc.resources import SPECS
from tests.support.masked import write


def fitted(spec, **options):
    options["form"] = "internal"
    return make_plan(load(spec, options), options, BrowserLayout("a library"))


def test_a_quantised_table_is_read_by_standard_operators():
    planned = fitted(SPECS / "smollm2.kv", quant="int4")
    assert planned.storage.plain_lookups and "gather_quantized" not in planned.relies_on
    assert planned.step.left_padding


def test_a_model_with_blocks_refuses_left_padding(tmp_path):
    planned = fitted(write(tmp_path, "causal or same_block(image)"))
    assert not planned.step.left_padding
    assert any("a library pads a batch on the left" in limit for limit in planned.limits)
