"""The specs in `specs/`, at their real sizes."""

import numpy as np
import onnx
import pytest
import torch
import transformers

import attnc
from attnc.commands.plan import plan
from attnc.frontend.load import load
from attnc.ir.experts import Experts
from attnc.ir.program import Elementwise, Linear, Norm
from attnc.reports import summary
from attnc.resources import SPECS
from attnc.runtime.genai_session import GenaiSession
from tests.support.graphs import nodes_of

READY = sorted(path.name for path in SPECS.glob("*.kv"))


@pytest.mark.parametrize("name", READY)
def test_each_plans_for_both_its_targets_and_shrinks(name):
    cpu, cuda = (plan(SPECS / name, target=t) for t in (None, "cuda"))
    assert (cpu.target.name, cpu.target.provider, cpu.target.dtype) == ("cpu", "cpu", "f32")
    assert (cuda.target.provider, cuda.target.dtype != "f32") == ("cuda", True)
    assert cpu.fixed_buffers and cuda.fixed_buffers
    assert cpu.model.stop_tokens

    small = load(SPECS / name, {}, shrink=True).model
    assert sum(np.prod(weight.shape) for weight in small.weights) < 20e6


@pytest.mark.parametrize("target", ["cuda_bf16", "cuda_int4"])
def test_a_target_to_ship_forgoes_no_contrib_operator(target):
    assert "would be faster" not in "".join(
        summary.contrib(plan(SPECS / "gemma4.kv", target=target))
    )


@pytest.mark.parametrize("name", [name for name in READY if name.startswith("gemma")])
def test_gemmas_residual_stream_is_f32_and_its_products_are_not(name):
    model = load(SPECS / name, {"target": "cuda"}).model
    tensors = model.decoder.tensors
    stream = [t for t in tensors if t.path.removeprefix("model.layers.").isdigit()]
    stream = [t for t in stream if isinstance(t.op, Norm | Elementwise)]
    stream = [t for t in stream if t.width == tensors[1].width]
    assert len(stream) >= 6 * len(model.layers)
    assert all(t.in_f32 for t in stream)
    products = [t for t in tensors if isinstance(t.op, Linear | Experts)]
    assert all(t.in_f32 == t.path.endswith(".router") for t in products)

    if model.media and not model.media.image.groups:
        steps = model.media.image.program.tensors
        wide = [t.op.weight.name.split(".")[-2] for t in steps if t.in_f32 and t.inputs]
        assert wide == ["patch_ln1", "patch_dense", "patch_ln2"]


@pytest.mark.parametrize("name", ["gemma4.kv", "gemma4-transformers.kv"])
def test_the_real_12b_compiles_without_weights(name, tmp_path):
    options = {"target": "cuda", "capacity": "32k"}
    built = plan(SPECS / name, **options)
    assert len(built.model.weights) == 677
    assert sum(np.prod(weight.shape) for weight in built.model.weights) == 11_959_730_224
    assert sum(map(built.cache_bytes, built.groups)) < 2**30
    assert sum(built.cache_bytes(group, 32768) for group in built.groups) == 10.5 * 2**30

    attnc.compile(SPECS / name, tmp_path, no_weights=True, **options)
    graph = onnx.load(tmp_path / "model.onnx", load_external_data=False).graph
    nodes = list(nodes_of(graph))
    assert len({node.input[0] for node in nodes if node.op_type == "TensorScatter"}) == 96
    assert {node.domain for node in nodes} == {""}
    assert {path.stem for path in tmp_path.glob("*.onnx")} == {
        "model",
        "embedding",
        "vision",
        "audio",
    }


@pytest.mark.hub
def test_gpt2_on_its_real_weights(tmp_path):
    hub_id = "openai-community/gpt2"
    # In f32 the reference's own rounding, which varies with the processor, takes most of the bound.
    reference = transformers.AutoModelForCausalLM.from_pretrained(hub_id, dtype="float64")
    prompt = transformers.AutoTokenizer.from_pretrained(hub_id)("The sky is blue because").input_ids
    spec = attnc.init(hub_id, tmp_path / "gpt2.kv")
    assert load(spec, {}).model.weights == load(SPECS / "gpt2.kv", {}).model.weights

    for form in ("internal", "external", "maskless", "gqa"):
        folder = attnc.compile(SPECS / "gpt2.kv", tmp_path / "out", form=form).folder
        session, ids, ours = GenaiSession(folder, threads=1), list(prompt), []
        for step in range(32):
            ours.append(session.step([ids[-1:] if step else ids])[0].copy())
            ids.append(int(ours[-1].argmax()))
        del session
        with torch.no_grad():
            theirs = reference(torch.tensor([ids[:-1]])).logits[0, len(prompt) - 1 :].numpy()
        assert theirs.argmax(-1).tolist() == ids[len(prompt) :], form
        assert np.abs(ours - theirs).max() < 1e-3, form
