"""The contract's list of states, which the driver follows."""

import numpy as np
import onnx
import pytest

import attnc
from attnc import Driver, manifest
from tests.support.built import change_json
from tests.support.kv import refusal

# The logits are the sum of a row's ids so far, and the count of its steps, which is kept in int8.
SUMS = """
<ir_version: 10, opset_import: ["" : 21]>
sums (int64[B, S] input_ids, float[B, 1] total, int8[B, 1] steps)
    => (float[B, 1, 2] logits, float[B, 1] new_total, int8[B, 1] new_steps)
<int64[1] axis = {1}, int8 one = {1}> {
  ids = Cast<to = 1>(input_ids)
  sum = ReduceSum(ids, axis)
  new_total = Add(total, sum)
  new_steps = Add(steps, one)
  count = Cast<to = 1>(new_steps)
  both = Concat<axis = 1>(new_total, count)
  logits = Unsqueeze(both, axis)
}
"""


@pytest.fixture
def sums(handmade):
    folder = attnc.compile(handmade.spec, handmade.out, io="explicit").folder
    onnx.save(onnx.parser.parse_model(SUMS), folder / "model.onnx")
    common = {"layer": 0, "shape": [1], "update": "replace", "rewindable": False, "reach": None}
    states = [
        {"name": name, "output": f"new_{name}", "dtype": dtype, **common}
        for name, dtype in (("total", "f32"), ("steps", "int8"))
    ]

    def change(data):
        data["contract"].update(states=states)
        data["plan"] = {}

    change_json(folder / "attnc.json", change)
    return Driver(folder, batch=2, threads=1)


def test_replaced_states_are_carried_in_their_own_types(sums):
    sums.step([[1, 2], [10, 20]])
    assert sums.step([[3], [30]]).tolist() == [[6, 2], [60, 2]]
    assert sums.caches["steps"].numpy().dtype == np.int8
    sums.reset()
    assert sums.step([[4], [5]]).tolist() == [[4, 1], [5, 1]]


def test_a_replaced_state_rewinds_only_to_nothing(sums):
    sums.step([[1, 2], [10, 20]])
    assert "keeps no earlier version" in refusal(sums.rewind, [0, 1])
    sums.rewind([2, 0])
    assert sums.step([[3], [30]]).tolist() == [[6, 2], [30, 1]]


def test_a_damaged_contract_is_refused(handmade):
    folder = attnc.compile(handmade.spec, handmade.out, no_weights=True).folder
    change_json(folder / "attnc.json", lambda data: data["contract"]["states"][0].pop("dtype"))
    assert "`dtype` - at `$.contract.states[0]`" in refusal(manifest.read, folder)
