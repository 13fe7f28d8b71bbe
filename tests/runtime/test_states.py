"""The contract's list of states: the driver follows it, and older folders are given one."""

import json

import numpy as np
import onnx
import pytest

import attnc
from attnc import Driver, manifest
from tests.support.built import change_json
from tests.support.kv import refusal

NEW_KEYS = ("states", "session_options", "kernels", "batch_turns", "abilities")
WINDOWED = "mask = k <= q and q - k < 8"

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
        data["contract"].update(states=states, caches=[])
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


def as_format_1(data):
    data["format"] = 1
    for key in NEW_KEYS:
        del data["contract"][key]


@pytest.mark.parametrize(
    "options", [{}, {"form": "internal"}, {"form": "gqa"}, {"provider": "cuda", "dtype": "f16"}]
)
def test_format_1_is_given_the_contract_of_today(handmade, options):
    handmade.edit("mask = k <= q", WINDOWED)
    folder = attnc.compile(handmade.spec, handmade.out, no_weights=True, **options).folder
    written = json.loads((folder / "attnc.json").read_text())
    change_json(folder / "attnc.json", as_format_1)
    if "provider" in options:  # format 1 had no session options for CUDA
        written["contract"]["session_options"] = {}
    assert manifest.read(folder) == written
    assert len(written["contract"]["states"]) == 4


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: (as_format_1(data), data.update(plan=[])),
        lambda data: (as_format_1(data), data["contract"].update(caches=[{}])),
        lambda data: data["contract"]["states"][0].pop("dtype"),
    ],
)
def test_a_damaged_contract_is_refused(handmade, damage):
    folder = attnc.compile(handmade.spec, handmade.out, no_weights=True).folder
    change_json(folder / "attnc.json", damage)
    assert "is not a manifest that attnc wrote" in refusal(manifest.read, folder)
