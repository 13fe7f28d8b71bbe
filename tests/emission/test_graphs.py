"""The structure of each form, read back from the ONNX file."""

import json
from collections import Counter

import onnx
import pytest

import attnc
from attnc.resources import SPECS
from tests.support.built import built
from tests.support.graphs import nodes_of
from tests.support.handmade import contents
from tests.support.masked import Masked


def read(folder):
    graph = onnx.load(folder / "model.onnx", load_external_data=False).graph
    return graph, list(nodes_of(graph))


def without_weights(name, tmp_path, **options):
    return read(attnc.compile(SPECS / name, tmp_path / "out", no_weights=True, **options).folder)


def of_type(nodes, op):
    return [node for node in nodes if node.op_type == op and "layers." in node.name]


def attributes(node):
    return {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *(("llama", {"form": form}) for form in ("internal", "external", "maskless")),
        ("gemma2", {"ort": "1.23"}),
        ("gemma4-e", {"io": "explicit"}),
        ("gemma4", {}),
        ("gemma4", {"provider": "cuda", "dtype": "f16"}),
        ("gemma4", {"provider": "cuda", "dtype": "bf16"}),
    ],
    ids=str,
)
def test_graphs_are_standard_onnx_and_pass_the_full_check(name, options):
    for file in built(name, capacity=256, **options).glob("*.onnx"):
        onnx.checker.check_model(file, full_check=True)
        nodes = list(nodes_of(onnx.load(file, load_external_data=False).graph))
        assert {node.domain for node in nodes} == {""}
        assert len({node.name for node in nodes}) == len(nodes)
        assert all(node.name.startswith("/") for node in nodes)


@pytest.mark.parametrize("provider", ["cpu", "cuda"])
def test_maskless_is_causal_attention_with_nonpad_and_has_fewer_nodes(tmp_path, provider):
    target = {"target": provider}
    _, external = without_weights("smollm2.kv", tmp_path, form="external", ort="1.27", **target)
    graph, nodes = without_weights("smollm2.kv", tmp_path, form="maskless", **target)
    assert len(nodes) < len(external)
    attentions, scatters = of_type(nodes, "Attention"), of_type(nodes, "TensorScatter")
    branches = 1 if provider == "cpu" else 2  # on CUDA, one token has a branch of its own
    assert (len(attentions), len(scatters)) == (30 * branches, 60 * branches)
    for node in attentions:
        # The CPU's last layer has one query in any step.
        single = "/decode/" in node.name or (provider == "cpu" and "layers.29/" in node.name)
        assert attributes(node).get("is_causal") == (None if single else 1)
        assert [bool(name) for name in node.input] == [True] * 3 + [False] * 3 + [True]
        assert len(node.output) == 1
    presents = {output.name for output in graph.output[1:61]}
    writers = scatters if provider == "cpu" else [n for n in graph.node if n.op_type == "If"]
    assert presents <= {name for node in writers for name in node.output}


@pytest.mark.parametrize("provider", ["cpu", "cuda"])
def test_the_external_mask_is_built_once_for_the_group(tmp_path, provider):
    _, nodes = without_weights(
        "smollm2.kv", tmp_path, form="external", provider=provider, dtype="f32"
    )
    attentions = of_type(nodes, "Attention")
    assert all(node.input[6] for node in attentions)
    assert len({node.input[3] for node in attentions} - {""}) == 1
    assert not of_type(nodes, "LessOrEqual")
    assert Counter(node.op_type for node in nodes)["Cos"] <= 2  # every token, and the last alone


def test_the_12b_for_cuda(tmp_path):
    graph, nodes = without_weights("gemma4.kv", tmp_path, target="cuda", capacity="32k")
    scatters = of_type(nodes, "TensorScatter")
    assert len({node.input[0] for node in scatters}) == 96 == len(scatters) / 2
    written = {node.output[0] for node in scatters}
    decoding = [node for node in of_type(nodes, "Attention") if node.name.startswith("/decode/")]
    assert len({node.input[1] for node in decoding} & written) == 48
    assert all(node.input[6] for node in decoding)
    assert not {node.op_type for node in nodes} & {"Loop", "NonZero", "GroupQueryAttention"}

    plan = json.loads((tmp_path / "out" / "attnc.json").read_text())["plan"]
    assert plan["cache_bytes"] < 2**30
    for group in plan["groups"]:
        assert group["slots"] % 8 == 0 and group["decisions"]["folded_heads"]["on"]
        assert group["kernels"]["prefill"]["kernel"] == "memory-efficient"
    assert [output.name for output in graph.output][:2] == ["logits", "present.0.key"]


def test_layers_that_borrow_own_no_cache(tmp_path):
    graph, _ = without_weights("gemma4-e2b.kv", tmp_path)
    layers = {int(given.name.split(".")[1]) for given in graph.input if "past" in given.name}
    assert layers == {*range(15), 35}  # the last holds the length


@pytest.mark.parametrize("form", ["internal", "external", "maskless"])
def test_a_causal_node_that_borrows_a_cache_states_its_length(form, tmp_path):
    """With no past and no length, the CPU and CUDA align the causal mask differently."""
    text = (SPECS / "gemma4-e2b.kv").read_text().replace("window(512)", "window(8k)")
    (tmp_path / "causal.kv").write_text(text)
    _, nodes = without_weights(tmp_path / "causal.kv", tmp_path, form=form, provider="cuda")
    attentions = of_type(nodes, "Attention")
    causal = [node for node in attentions if attributes(node).get("is_causal")]
    # From the last layer that writes a cache, only the last query attends.
    assert len(causal) == (0 if form == "internal" else 14)
    assert all(node.input[6] for node in causal)


def test_graph_capture_keeps_control_flow_out(tmp_path):
    model = Masked(tmp_path, "causal and window(8)", cache="needs = [graph_capture]")
    assert not {node.op_type for node in read(model.compile())[1]} & {"If", "Loop"}
    config = json.loads((model.compile(provider="cuda") / "genai_config.json").read_text())
    options = config["model"]["decoder"]["session_options"]["provider_options"]
    assert options == [{"cuda": {"enable_cuda_graph": "1", "use_tf32": "0", "sdpa_kernel": "19"}}]


def test_the_same_inputs_give_the_same_bytes(tmp_path, attnc_process):
    model = Masked(tmp_path, "window(8) and (causal or same_block(image))", "bias = alibi(4)")
    for seed in "12":
        attnc_process("compile", model.spec, "-o", tmp_path / seed, PYTHONHASHSEED=seed)
    assert contents(tmp_path / "1") == contents(tmp_path / "2") != {}
