import numpy as np
import onnx
import onnxruntime
import pytest

from attnc.emission.graph import Builder, Value
from attnc.emission.onnx_model import to_bytes
from attnc.targets.target import resolve


def target(ort="1.32"):
    fields = {"genai": None, "opset": None, "quant": "none", "quant_overrides": (), "spans": {}}
    return resolve(name="cpu", provider="cpu", ort=ort, dtype="f32", **fields)[0]


def checked(graph):
    data = to_bytes(graph, target(), {})
    assert data == to_bytes(graph, target(), {})
    onnx.checker.check_model(data, full_check=True)
    return onnxruntime.InferenceSession(data)


def test_bodies_read_and_return_the_values_around_them():
    b = Builder("main")
    x, twice = b.input("x", "f32", ("n",)), b.input("twice", "bool", ())

    def step(_, going, total):
        return [going, b("Add", total, x)]

    def looped():
        inputs = [Value("i", "i64", ()), Value("going", "bool", ()), Value("total", "f32", ("n",))]
        return [b("Loop", 2, b.const(True, "bool"), x, body=b.body("step", step, inputs))]

    branches = {"then_branch": b.body("a", looped), "else_branch": b.body("b", lambda: [x])}
    b.output(b("If", twice, **branches), "y", "f32", ("n",))
    session = checked(b.finish())
    for flag, factor in ((True, 3), (False, 1)):
        (y,) = session.run(None, {"x": np.float32([1, 2]), "twice": np.array(flag)})
        assert y.tolist() == [factor, 2 * factor]


@pytest.mark.parametrize("element", ["f32", "f16", "bf16"])
def test_constants_of_each_float_type_keep_minus_infinity(element):
    b = Builder("main")
    b.output(b.cast(b.const([-np.inf, 1.5], element), "f32"), "y", "f32", (2,))
    assert checked(b.finish()).run(None, {})[0].tolist() == [-np.inf, 1.5]


def test_the_ir_version_is_the_targets_and_not_the_installed_onnxs():
    b = Builder("main")
    b.output(b("Neg", b.input("x", "f32", (1,))), "y", "f32", (1,))
    model = onnx.load_from_string(to_bytes(b.finish(), target("1.23"), {}))
    assert model.ir_version <= 11
    assert [(o.domain, o.version) for o in model.opset_import] == [("", 23)]
