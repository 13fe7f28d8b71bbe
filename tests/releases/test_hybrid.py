"""Hybrid and latent models on old releases, and at their real shapes on the CUDA tracer."""

import json

import pytest

import attnc
from attnc.resources import SPECS
from tests.releases import jobs
from tests.releases.installed import PINS, needs_releases, needs_tracer, on_cpu
from tests.releases.tracing import Step, assert_stays_on_the_gpu, trace
from tests.support.hybrid import compiled
from tests.support.kv import write
from tests.support.parity import assert_parity

# Each kind of layer at the sizes of transformers' defaults, which are those of a published model.
SHAPES = {
    "qwen3_5_moe_text": {"num_hidden_layers": 4},
    "qwen3_next": {"num_hidden_layers": 4},
    "lfm2_moe": {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]},
    "granitemoehybrid": {
        "num_hidden_layers": 2,
        "layer_types": ["mamba", "attention"],
        "mamba_d_state": 128,
        "intermediate_size": 768,
    },
    "nemotron_h": {"hybrid_override_pattern": "M-*E", "moe_intermediate_size": 1856},
    "deepseek_v3": {"num_hidden_layers": 3, "first_k_dense_replace": 2, "n_routed_experts": 32},
    "glm4_moe_lite": {"num_hidden_layers": 3},
}


def parity(folder, layers, **options):
    assert_parity(*compiled(folder, layers, **options), tolerance=1e-4)


class TestOldReleases:
    pytestmark = needs_releases

    @pytest.mark.parametrize("pin", PINS[2:])
    def test_a_recurrence_is_right_in_each_pins_own_genai(self, pin, tmp_path):
        on_cpu(pin)(parity, tmp_path, '["delta", one, "gated", "conv", one]', ort=pin)

    @pytest.mark.parametrize("pin", PINS[:2])
    def test_a_convolution_needs_no_contrib_operator(self, pin, tmp_path):
        folder, reference = compiled(tmp_path, '["conv", one]', ort=pin)
        (_, last), _ = on_cpu(pin)(jobs.steps, folder, [[[1, 2, 3], [4]], [[5], [6]]])
        assert last["last"][1] == pytest.approx(reference([4, 6])[-1], abs=1e-4)


class TestTraced:
    pytestmark = needs_tracer

    @pytest.mark.parametrize(
        "options", [{}, {"dtype": "bf16"}, {"quant": "int4"}, {"ort": "1.28"}], ids=str
    )
    @pytest.mark.parametrize("spec", ["qwen3.5.kv", "lfm2.kv"])
    def test_a_ready_spec_stays_on_the_gpu(self, spec, options):
        assert_stays_on_the_gpu(SPECS / spec, **options)

    @pytest.mark.parametrize("model_type", SHAPES)
    def test_a_family_stays_on_the_gpu(self, model_type, tmp_path):
        settings = {"model_type": model_type, "max_position_embeddings": 8192} | SHAPES[model_type]
        write(tmp_path, json.dumps(settings), "config.json")
        assert_stays_on_the_gpu(attnc.init(tmp_path, tmp_path / "model.kv"))

    @pytest.mark.parametrize("spec", ["qwen3.5.kv", "lfm2.kv"])
    def test_a_decode_step_is_captured(self, spec, tmp_path):
        text = (SPECS / spec).read_text() + "cache { needs = [graph_capture] }\n"
        built = attnc.compile(
            write(tmp_path, text), tmp_path / "m", target="cuda", no_weights=True, text_only=True
        )
        [traced] = trace(built.folder, Step(100, 1), capture=True)
        assert not traced.error and not traced.waits, str(traced)
