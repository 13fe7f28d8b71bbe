import numpy as np
import pytest

import attnc
from attnc.emission.graph import Node, Value
from attnc.reports.inference import Inference, Tensor, UnknownShapeError
from attnc.resources import SPECS


def outputs(op, *inputs, domain="", **attributes):
    node = Node(op, op, domain, (), (Value("y"),), attributes)
    return Inference(24).outputs(node, inputs)[0]


def test_counts_are_computed_and_activations_only_shaped():
    x = Tensor((2, 3, 8), "f16")
    assert outputs("Shape", x, start=1).data.tolist() == [3, 8]
    assert outputs("Div", Tensor.of([-7]), Tensor.of([2])).data.tolist() == [-3]
    found = outputs("ArgMax", x, axis=-1, keepdims=0)
    assert (found.shape, found.element, found.data) == ((2, 3), "i64", None)
    assert outputs("NonZero", Tensor.of(np.eye(3), "bool")).shape == (2, 3)


def test_an_output_that_is_left_out_needs_no_shape():
    node = Node("a", "Attention", "", (), (Value("y"), None, None, Value("scores")), {})
    query, keys = Tensor((1, 2, 3, 8), "f16"), Tensor((1, 2, 5, 8), "f16")
    assert Inference(24).outputs(node, [query, keys, keys])[3].shape == (1, 2, 3, 5)


def test_no_shape_is_guessed():
    with pytest.raises(UnknownShapeError):
        outputs("NonZero", Tensor((4,), "bool"))
    with pytest.raises(KeyError, match="Novel"):
        outputs("Novel", Tensor((4,), "f16"), domain="com.microsoft")


@pytest.mark.matrix
@pytest.mark.parametrize("spec", sorted(SPECS.glob("*.kv")), ids=lambda spec: spec.stem)
@pytest.mark.parametrize("quant", ["none", "int4"])
def test_every_operator_of_a_ready_spec_has_a_shape(spec, quant):
    options = {"provider": "cuda", "dtype": "bf16", "quant": quant, "capacity": 1024}
    memory = attnc.explain(spec, step=512, **options).data["memory"]
    assert 0 < memory["peak"] <= memory["reserved"]
