"""Which form a mixture of experts gets, how it is quantised, and what a spec may not say."""

import pytest

import attnc
from attnc.lowering.activations import KnownActivation
from attnc.lowering.experts import FusedExperts
from attnc.lowering.storage import Dense
from attnc.resources import SPECS
from tests.support.kv import refusal, transcript, write
from tests.support.mixture import SWIGLU, Mixture, planned, save, spec
from tests.support.placement import on_the_host

CUDA = {"provider": "cuda", "dtype": "f16"}
GEGLU = "fn(g, u) = u * gelu_tanh(g)"


def fused(plan):
    return next((i.op for i in plan.instructions.values() if isinstance(i.op, FusedExperts)), None)


@pytest.mark.parametrize(
    ("activate", "known"),
    [
        ("fn(g, u) = u * sigmoid(g) * g", ("swiglu", 1, 0, None)),
        ("fn(g, u) = (1 + u) * (g * sigmoid(1.7 * g))", ("swiglu", 1.7, 1, None)),
        ("fn(g, u) = silu(clamp(g, high = 7)) * clamp(u, -7, 7)", ("swiglu", 1, 0, 7)),
        (GEGLU, ("geglu",)),
        ("fn(u) = relu(u) * relu(u)", ("relu2",)),
        ("fn(u) = relu(u)", None),
        ("fn(g, u) = silu(u) * g", None),
        ("fn(g, u) = gelu(g) * u", None),
        ("fn(g, u) = 2 * silu(g) * u", None),
        ("fn(g, u) = silu(g) * u * u", None),
        ("fn(g, u) = silu(g) * (u - 1)", None),
        ("fn(g, u) = silu(g) * clamp(u, -7, 7)", None),
        ("fn(g, u) = silu(min(g, 7)) * clamp(u, -6, 7)", None),
        ("fn(g, u) = min(silu(g), 7) * clamp(u, -7, 7)", None),
        ("fn(g, u) = fold(range(60), g, fn(x, i) = x * x)", None),
    ],
)
def test_only_the_operators_own_activations_are_fused(tmp_path, activate, known):
    gated = f"gated = {'fn(g' in activate}".lower()
    found = fused(planned(tmp_path, gated, activate, options=CUDA))
    assert (found and found.activation) == (known and KnownActivation(*known))


@pytest.mark.parametrize(
    ("router", "routes"),
    [
        ("softmax_router(logits, 2)", True),
        ("softmax_router(logits, 3)", False),
        ("softmax_router(logits, 2, normalise = false)", False),
        ("record(scores = -logits, weights = softmax_router(logits, 2).weights)", False),
        ("sigmoid_router(logits, 2)", False),
    ],
)
def test_the_operator_routes_only_by_its_own_rule(tmp_path, router, routes):
    assert fused(planned(tmp_path, router=router, options=CUDA)).routes == routes


@pytest.mark.parametrize(
    ("options", "fields", "reason"),
    [
        ({"ort": "1.28", "quant": "int4"}, {}, None),
        ({"ort": "1.27"}, {}, "`moe`"),
        ({"ort": "1.32"}, {"activate": GEGLU}, None),
        ({"ort": "1.31"}, {"activate": GEGLU}, "`moe_activations`"),
        ({"dtype": "f32", "quant": "int4"}, {}, "`qmoe`"),
        ({}, {"width": 96}, None),
        ({"quant": "int8"}, {"width": 96}, "no multiple of 64"),
        ({}, {"target": 'quant_overrides = [["*.down_proj", int8]]'}, "quantised differently"),
    ],
)
def test_the_split_form_stands_in_and_rules_out_capture(tmp_path, options, fields, reason):
    plan = planned(tmp_path, options=CUDA | options, **fields)
    (decision,) = (d for d in plan.decisions if d.name == "fused_experts")
    assert decision.on == bool(fused(plan)) == (reason is None)
    assert (reason or "") in decision.reason
    assert (plan.abilities["graph_capture"] is None) == decision.on
    assert on_the_host(plan) == set()


@pytest.mark.parametrize(
    ("options", "fields", "reason"),
    [
        ({"quant": "int4"}, {}, None),
        ({"quant": "int4", "ort": "1.30"}, {}, "`qmoe_int8_inputs`"),
        ({"quant": "int4"}, {"activate": GEGLU}, "`moe_activations`"),
        ({}, {}, "the split form is as fast"),
    ],
)
def test_the_cpu_fuses_only_where_that_is_faster(tmp_path, options, fields, reason):
    plan = planned(tmp_path, options=options, **fields)
    (decision,) = (d for d in plan.decisions if d.name == "fused_experts")
    assert decision.on == (reason is None) and (reason or "") in decision.reason


def test_a_need_for_capture_refuses_the_split_form(tmp_path):
    target = "} \n cache { needs = [graph_capture]"
    told = refusal(planned, tmp_path, target=target, options=CUDA | {"ort": "1.27"})
    assert "the split form of experts" in told


def test_the_form_does_not_change_the_data_file(tmp_path):
    new, old = (planned(tmp_path, options=CUDA | {"ort": ort}) for ort in ("1.32", "1.27"))
    assert fused(new) and not fused(old) and new.storage.items == old.storage.items


@pytest.mark.parametrize(
    ("arguments", "override", "bits"),
    [("", "", 4), ("mxfp4 = true", "", 8), ("mxfp4 = true", '["experts.*", int4]', 4)],
)
def test_int4_spares_the_router_and_mxfp4(tmp_path, arguments, override, bits):
    plan = planned(tmp_path, arguments, target=f"quant = int4, quant_overrides = [{override}]")
    (experts,), (router,) = plan.storage.experts.values(), plan.storage.products.values()
    assert (experts.up.bits, experts.down.bits, experts.up.exact) == (bits, bits, bits == 8)
    assert isinstance(router.matrix, Dense)


def test_a_build_that_the_cpu_cannot_run_says_so(tmp_path):
    for activate, says in ((GEGLU, True), (SWIGLU, False)):
        limits = planned(tmp_path, "", activate, options=CUDA).limits
        assert any("--without fused_experts" in limit for limit in limits) == says


def test_the_driver_names_what_the_cpu_lacks(tmp_path):
    save(tmp_path, Mixture().tensors("stacked"))
    folder = attnc.compile(spec(tmp_path, "", GEGLU), tmp_path / "out", **CUDA).folder
    told = refusal(attnc.Driver, folder, provider="cpu")
    assert "only SwiGLU" in told and "--without fused_experts" in told


@pytest.mark.parametrize(
    ("options", "warned"),
    [({"quant": "int4", "ort": "1.30"}, True), ({"quant": "int4"}, False), ({}, False)],
)
def test_more_tensors_than_linux_maps(tmp_path, options, warned):
    text = (SPECS / "qwen3-moe.kv").read_text().replace("experts = 128", "experts = 512")
    warnings = attnc.explain(write(tmp_path, text), **options).data["warnings"]
    assert any("98,304 tensors" in warning for warning in warnings) == warned


def test_mistakes(tmp_path, snapshot):
    cases = [
        {"active": 7, "router": "record(scores = logits, weights = none)"},
        {"router": "record(scores = logits, weights = x)"},
        {"router": "sigmoid_router(logits, 2, groups = 4, active_groups = 2)"},
        {"count": 5000},
        {"arguments": 'each = ["w1", "w2"]'},
        {"arguments": 'stacked = ["w", "w"]'},
        {"arguments": "gated = false, interleaved = true"},
        {"arguments": "mxfp4 = true", "width": 48},
        {"activate": "silu"},
        {"activate": 'fn(g, u) = g * weight("w", [64])'},
        {"activate": "fn(g, u) = g * x"},
        {"activate": "fn(g, u) = g * position(g)"},
        {"activate": "fn(g, u) = concat([g, u])"},
    ]
    told = (refusal(planned, tmp_path, **case).splitlines() for case in cases)
    short = ("\n".join(line for line in lines if "|" not in line) for lines in told)
    snapshot(transcript(zip(cases, short, strict=True)))
