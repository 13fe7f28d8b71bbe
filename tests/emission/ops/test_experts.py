"""Both forms of a mixture of experts, and the NumPy reference, against a loop over tokens."""

import json
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest

import attnc
from attnc.frontend.load import load
from tests.support.mixture import ACTIVE, COUNT, Mixture, results, save, spec
from tests.support.parity import numpy_reference

MIXTURE = Mixture()
TOKENS = list(range(2, 22))
FORMS = {
    "split": {},
    "fused": {"provider": "cuda"},
    "split and interleaved": {"provider": "cuda", "without": ["fused_experts"]},
}
PRODUCTS = ("Gemm", "MatMulNBits")
CLAMPED = "fn(g, u) = (clamp(u, -0.8, 0.8) + 2) * min(g, 0.8) * sigmoid(min(g, 0.8) * 1.5)"


def clamped(gate, up):
    gate = np.minimum(gate, 0.8)
    return (up.clip(-0.8, 0.8) + 2) * gate / (1 + np.exp(-1.5 * gate))


def by_groups(logits):
    shares = 1 / (1 + np.exp(-logits))
    scores = shares + np.arange(COUNT) / 20
    groups = sorted([(0, 1), (2, 3), (4, 5)], key=lambda group: -scores[list(group)].sum())
    best = sorted(groups[0] + groups[1], key=lambda expert: -scores[expert])[:ACTIVE]
    return {expert: 2.5 * shares[expert] / shares[best].sum() for expert in best}


def lowest_logits(logits):
    return {expert: logits[expert] for expert in np.argsort(logits)[:ACTIVE]}


NEGATIVE = {"router": "record(scores = -logits, weights = logits)"}
# The spec's fields, then the arguments of `Mixture.expected`.
CASES = {
    "softmax": ({}, {}),
    "clamp and biases": (
        {"activate": CLAMPED, "arguments": "bias = true"},
        {"activate": clamped, "bias": True},
    ),
    "groups": (
        {"router": 'sigmoid_router(logits, 2, weight("nudge", [6]), 3, 2, scale = 2.5)'},
        {"route": by_groups},
    ),
    "negative weights": (NEGATIVE, {"route": lowest_logits}),
    "weighed inputs": (
        NEGATIVE | {"arguments": "weigh_input = true, bias = true"},
        {"route": lowest_logits, "weigh_input": True, "bias": True},
    ),
}


def prepared(folder, case):
    fields, arguments = CASES[case]
    tensors = MIXTURE.tensors("stacked", bias=arguments.get("bias", False))
    nudge = {"nudge": np.arange(COUNT, dtype=np.float32) / 20} if case == "groups" else {}
    save(folder, tensors | nudge)
    return spec(folder, **fields), np.array([MIXTURE.expected(t, **arguments) for t in TOKENS])


@pytest.mark.parametrize("case", CASES)
def test_the_reference(tmp_path, case):
    path, want = prepared(tmp_path, case)
    got = numpy_reference(load(path, {}).model, tmp_path)(TOKENS)
    np.testing.assert_allclose(got, want, atol=1e-5)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("case", CASES)
def test_the_graph(tmp_path, case, form):
    path, want = prepared(tmp_path, case)
    assert ("moe" in attnc.explain(path, **FORMS[form]).data["relies_on"]) == (form == "fused")
    np.testing.assert_allclose(results(path, TOKENS, **FORMS[form]), want, atol=1e-4)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("quant", "error"), [("none", 0.003), ("int8", 0.03), ("int4", 0.2)])
def test_16_bits_and_quantised(tmp_path, form, quant, error):
    path, want = prepared(tmp_path, "clamp and biases")
    spec(tmp_path, **CASES["clamp and biases"][0], target='quant_overrides = [["table", none]]')
    got = results(path, TOKENS, dtype="f16", quant=quant, **FORMS[form])
    assert np.linalg.norm(got - want) < error * np.linalg.norm(want)


@pytest.mark.parametrize("case", CASES)
def test_the_cpus_fused_operator_computes_what_the_split_form_does(tmp_path, case):
    path, want = prepared(tmp_path, case)
    spec(tmp_path, **CASES[case][0], target='quant = int4, quant_overrides = [["table", none]]')
    assert "qmoe" in attnc.explain(path).data["relies_on"]
    fused, split = (results(path, TOKENS, without=off) for off in ([], ["fused_experts"]))
    assert np.linalg.norm(fused - split) < 0.01 * np.linalg.norm(split)
    assert np.linalg.norm(fused - want) < 0.2 * np.linalg.norm(want)


def test_experts_without_a_gate(tmp_path):
    save(tmp_path, MIXTURE.tensors("each", gated=False))
    path = spec(tmp_path, "gated = false", "fn(up) = relu(up) * relu(up)")
    want = [MIXTURE.expected(token, lambda _, up: np.maximum(up, 0) ** 2) for token in TOKENS]
    np.testing.assert_allclose(results(path, TOKENS), want, atol=1e-4)


@pytest.mark.parametrize("options", [{}, {"dtype": "f16"}, {"quant": "int4", "dtype": "f16"}])
def test_a_token_costs_only_its_active_experts(tmp_path, options):
    """By ORT's own profile, which would also show weights that it casts on every step."""
    path, _ = prepared(tmp_path, "softmax")
    folder = attnc.compile(
        path, tmp_path / "out", capacity=8, without=["fused_experts"], **options
    ).folder
    settings = ort.SessionOptions()
    settings.enable_profiling, settings.profile_file_prefix = True, str(tmp_path / "profile")
    session = ort.InferenceSession(folder / "model.onnx", settings)
    dtype = np.float16 if options else np.float32
    caches = session.get_inputs()[2:]
    feeds = {each.name: np.zeros((1, each.shape[1], 8, each.shape[3]), dtype) for each in caches}
    session.run(None, feeds | {"input_ids": [[5]], "attention_mask": [[1]]})
    events = json.loads(Path(session.end_profiling()).read_text())
    nodes = [event for event in events if event["cat"] == "Node"]
    products = [n for n in nodes if n["name"].startswith(("/experts/up/", "/experts/down/"))]
    rows = [int(n["args"]["output_size"]) for n in products if n["args"]["op_name"] in PRODUCTS]
    assert (len(rows), np.count_nonzero(rows)) == (2 * COUNT, 2 * ACTIVE)
    casts = [n for n in nodes if n["args"]["op_name"] == "Cast"]
    assert max(int(n["args"]["output_size"]) for n in casts) < 64 * 64


@pytest.mark.parametrize(
    ("mxfp4", "options"),
    [("false", {"quant": "int4"}), ("false", {"provider": "cuda"}), ("true", {"quant": "int4"})],
)
def test_shrunk(tmp_path, mxfp4, options):
    sizes = {"width": "size(704, small = 64)", "hidden": "size(2816, small = 64)"}
    arguments = f"bias = true, transposed = true, interleaved = true, mxfp4 = {mxfp4}"
    path = spec(tmp_path, arguments, CLAMPED, **sizes)
    verdict = attnc.verify(path, shrink=True, **options)
    assert verdict.passed, str(verdict)


def test_without_a_gpu_verify_leaves_out_an_operator_that_only_cuda_has(tmp_path):
    path = spec(tmp_path, "", "fn(gate, up) = gelu_tanh(gate) * up")
    verdict = attnc.verify(path, shrink=True, provider="cuda")
    assert verdict.passed, str(verdict)


@pytest.mark.parametrize(("dtype", "by_divergence"), [("f32", False), ("f16", True)])
def test_verify_allows_for_experts_that_rounding_swaps(tmp_path, dtype, by_divergence):
    verdict = attnc.verify(spec(tmp_path), shrink=True, dtype=dtype)
    assert verdict.passed and ("mean KL" in str(verdict)) == by_divergence
