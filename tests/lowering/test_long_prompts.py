"""Long steps on the integer product: when they take it, and what they compute in the runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest

import attnc
from attnc.commands.plan import plan
from attnc.lowering import long_prompts
from attnc.resources import SPECS
from attnc.runtime.genai_session import GenaiSession
from tests.support.adapters import tuned
from tests.support.tiny import tiny

SHORTEST = 24
# Long and short turns, with tokens between them that read what each has cached.
ENDS = np.cumsum([SHORTEST - 1, 1, SHORTEST, 1, 1, 5, SHORTEST + 3, 1])


@pytest.fixture
def early(monkeypatch):
    monkeypatch.setattr(long_prompts, "SHORTEST", SHORTEST)


def conversation(session, ids):
    return np.array([session.step([turn.tolist()])[0] for turn in np.split(ids, ENDS)[:-1]])


def assert_alike(found, expected):
    """Int8 rows add a quarter of the error of 4 bits, itself a third of the logits' spread."""
    assert np.std(found - expected, axis=-1).max() < 0.15 * np.std(expected)


def both(model, tmp_path, **options):
    options = {"quant": "int4", "capacity": 128, **options}
    on = attnc.compile(model.spec, tmp_path / "on", **options)
    assert on._plan.uses("long_prompts")
    off = attnc.compile(model.spec, tmp_path / "off", without=["long_prompts"], **options)
    return on.folder, off.folder


def _wide(*cases):
    return [pytest.param(*case, marks=pytest.mark.matrix) for case in cases]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {}),
        ("gemma3", {"logits": "all", "quant": "int4_small"}),
        ("lfm2", {}),
        *_wide(
            ("gemma4", {}),
            ("gemma4", {"contrib": False}),
            ("gpt2", {"dtype": "f16"}),
            *(("llama", {"form": form}) for form in ("internal", "external", "gqa")),
        ),
    ],
    ids=str,
)
def test_only_long_steps_change_and_only_by_rounding(early, tmp_path, name, options):
    model = tiny(name)
    ids = np.array(model.tokens(100))
    found, expected = (conversation(GenaiSession(f), ids) for f in both(model, tmp_path, **options))
    if "dtype" not in options:  # ORT widens 16-bit values between nodes, but not across an If
        np.testing.assert_array_equal(found[:2], expected[:2])
    assert (found[2] != expected[2]).any()
    assert_alike(found, expected)


@pytest.mark.matrix
def test_a_delta_net_gains_a_quarter_of_its_own_error(early, tmp_path):
    """The tiny one magnifies any rounding about threefold, that of 4 bits too."""
    model = tiny("qwen3_5")
    ids = np.array(model.tokens(100))
    found, short = (conversation(GenaiSession(f), ids) for f in both(model, tmp_path))
    exact = np.asarray(model.logits(ids.tolist()))[ENDS - 1]
    assert 0 < np.std((found - short)[2:]) < 0.25 * np.std((short - exact)[2:])


def test_a_batch_counts_all_its_rows_unless_it_decodes(early, tmp_path):
    model = tiny("llama")
    ids = model.tokens(SHORTEST + 3)
    on, off = (attnc.Driver(folder, batch=SHORTEST) for folder in both(model, tmp_path))
    single = [[token] for token in ids[:SHORTEST]]
    np.testing.assert_array_equal(on.step(single), off.step(single))
    ragged = [ids[row : row + 1 + row % 3] for row in range(SHORTEST)]
    found, expected = on.step(ragged), off.step(ragged)
    assert (found != expected).any()
    assert_alike(found, expected)


@pytest.mark.matrix
@pytest.mark.parametrize("io", ["genai", "explicit"])
def test_a_switchable_adapter_applies_in_a_long_step(early, tmp_path, io):
    model, adapters = tiny("llama"), {"own": tuned("llama", tmp_path / "own").folder}
    folders, ids = both(model, tmp_path, switchable_adapters=adapters, io=io), model.tokens(100)
    found, expected = (conversation(attnc.Driver(f, adapter="own"), ids) for f in folders)
    base = conversation(attnc.Driver(folders[0]), ids)
    assert 0 < np.std((found - expected)[2:]) < 0.5 * np.std((base - expected)[2:])


def test_ort_does_not_make_the_rows_at_load(early, tmp_path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    onnxruntime.InferenceSession(both(tiny("llama"), tmp_path)[0] / "model.onnx", options)
    graph = onnx.load(tmp_path / "optimised.onnx", load_external_data=False).graph
    branches = (a.g for node in graph.node if node.op_type == "If" for a in node.attribute)
    operators = [node.op_type for branch in branches for node in branch.node]
    assert operators.count("QLinearMatMul") == operators.count("MatMulIntegerToFloat") > 0


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("qwen3", {"quant": "int4"}, "a step of 448 tokens"),
        ("qwen3", {"quant": "int4", "capacity": 256}, "no prompt has"),
        ("qwen3-moe", {"quant": "int4"}, "an expert sees too few"),
        ("qwen3", {"quant": "int8"}, None),
        ("qwen3", {"quant": "int4", "provider": "cuda", "dtype": "f16"}, None),
    ],
    ids=str,
)
def test_which_builds_have_the_program(name, options, reason):
    decisions = {d.name: d.reason for d in plan(SPECS / f"{name}.kv", **options).decisions}
    assert reason in decisions["long_prompts"] if reason else "long_prompts" not in decisions
