import numpy as np

from attnc.ir.attention import PlainLayer
from attnc.verification.numpy_model import NumpyModel
from tests.support.kv import loaded, refusal

MIXED = """
fn block(x, layer) = x + (if layer.attends then attend(layer, x, x, x) else tanh(x))
model { decoder = forward, layers = LAYERS }
"""


def model_of(folder, layers):
    return loaded(folder, MIXED.replace("LAYERS", layers)).model


def test_a_text_is_a_layer_that_does_not_attend(tmp_path):
    model = model_of(tmp_path, 'cycle(["mlp", a], 4)')
    assert model.layers[0] == PlainLayer(0, "mlp")
    assert [layer.index for layer in model.attending] == [1, 3]
    assert [state.name for state in model.states][::2] == [
        "past_key_values.1.key",
        "past_key_values.3.key",
    ]


def test_no_layer_need_attend(tmp_path):
    model = model_of(tmp_path, 'repeat("mlp", 2)')
    assert model.groups == model.states == ()
    table = np.random.default_rng(0).normal(size=(50, 32))
    x = table[[3, 4]] + np.tanh(table[[3, 4]])
    want = (x + np.tanh(x)) @ table.T
    np.testing.assert_allclose(NumpyModel(model, lambda weight: table)([3, 4]), want)


def test_attending_in_such_a_layer_is_refused(tmp_path):
    told = refusal(loaded, tmp_path, 'model { decoder = forward, layers = [a, "a"] }')
    assert 'layer 1 is the text "a", so it does not attend' in told
