"""The plan against the graph: each layer's nodes are the parts that lowering named."""

import re
from collections import Counter, defaultdict

import pytest

import attnc
from attnc.commands.plan import plan
from attnc.emission.decoder import decoder_graph
from attnc.ir.program import Attend
from attnc.lowering.phases import Program
from attnc.resources import SPECS

READY = sorted(path.stem for path in SPECS.glob("*.kv"))
OPERATORS = {"Attention": "Attention", "GroupQueryAttention": "GroupQueryAttention"}
VARIANTS = [
    {"contrib": True},
    {"quant": "int4", "provider": "cpu", "dtype": "f32"},
    {"form": "internal"},
    {"form": "gqa"},
    {"provider": "cuda", "dtype": "f16", "quant": "int4"},
    {"provider": "cuda", "dtype": "f16", "needs": ["graph_capture"]},
]


def emitted(graph):
    """For each layer, how many nodes of each operator lie under its `attend`."""
    found = defaultdict(Counter)
    for node in graph.all_nodes():
        if match := re.search(r"\.(\d+)/(.*/)?attend/", node.name):
            found[int(match[1])][node.op] += 1
    return found


def planned_nodes(planned, own):
    """The same, from the plan alone."""
    wanted = Counter()
    tail = (t.op.layer for t in planned.phases.tail if isinstance(t.op, Attend))
    for program in [Program("tail")] if own.layer in tail else planned.phases.programs:
        if program.phase or own.dispatch == "none":
            phases = writers = [own.phases[program.phase or "prefill"]]
        else:
            phases = [own.decode, own.prefill]
            writers = phases if own.dispatch == "branch" else [own.prefill]
        for kernel in (kernel for parts in phases for kernel in parts.kernels):
            wanted[OPERATORS.get(kernel.operator, "Softmax")] += 1
            wanted["Loop"] += bool(kernel.tile and kernel.keys != "tiles")
        group = next(g for g in planned.groups if g.group is own.layer.group)
        buffers = len(group.buffers_of(own.layer.index))
        wanted["TensorScatter"] += buffers * sum(p.write in ("scatter", "ring") for p in writers)
    return +wanted


def assert_the_plan_is_true(planned):
    found = emitted(decoder_graph(planned))
    assert set(found) == set(planned.phases.layers)
    for index, own in planned.phases.layers.items():
        counted = ("Softmax", "Loop", "TensorScatter", *OPERATORS)
        assert +Counter({op: found[index][op] for op in counted}) == planned_nodes(planned, own)


@pytest.mark.parametrize("name", READY)
def test_each_layer_of_each_target_has_its_planned_nodes(name):
    spec = SPECS / f"{name}.kv"
    for target in plan(spec).spec.target_names:
        assert_the_plan_is_true(plan(spec, target=target))


@pytest.mark.parametrize("options", VARIANTS, ids=str)
@pytest.mark.parametrize("name", ["gemma4-e2b", "llama3.2"])
def test_so_has_each_layer_of_other_builds(name, options):
    assert_the_plan_is_true(plan(SPECS / f"{name}.kv", **options))


def test_layers_that_borrow_are_predicted_apart():
    spec, options = SPECS / "gemma4-e2b.kv", {"provider": "cuda", "dtype": "f16", "quant": "int4"}
    planned = plan(spec, **options)
    for own in planned.phases.layers.values():
        assert (own.decode.predicted.kernel == "XQA") == (own.decode.write == "kernel")
    assert "decode kernel in layers 4, 9, 14: XQA" in str(attnc.explain(spec, **options))


def branches(graph):
    return [node for node in graph.all_nodes() if node.op == "If"]


def test_cuda_branches_once_at_the_top():
    graph = decoder_graph(plan(SPECS / "mistral.kv", provider="cuda", dtype="f16"))
    (top,) = (node for node in graph.nodes if node.op == "If")
    assert not branches(top.attributes["then_branch"])


@pytest.mark.parametrize(
    "options", [{}, {"quant": "int4"}, {"provider": "cuda", "dtype": "f16", "quant": "int4"}]
)
def test_no_weight_that_ort_packs_is_multiplied_twice(options):
    graph = decoder_graph(plan(SPECS / "mistral.kv", **options))
    sources = {n.outputs[0]: n.inputs[0] for n in graph.all_nodes() if n.op == "Identity"}
    products = (n.inputs[1] for n in graph.all_nodes() if n.op in ("Gemm", "MatMulNBits"))
    assert set(Counter(sources.get(weight, weight) for weight in products).values()) == {1}
