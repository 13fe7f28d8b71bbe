"""One graph and several adapter files, in stock genai and in the driver, against PEFT."""

import numpy as np
import onnx
import pytest

import attnc
from tests.support.adapters import tuned
from tests.support.built import change_json, command
from tests.support.tiny import tiny

IDS = list(range(20, 35))


def rms(errors):
    return np.sqrt(np.square(errors).mean())


def pair(name, tmp_path):
    """Their ranks and modules differ, so each leaves some inputs at their defaults."""
    linears = ["c_attn", "c_fc"] if name == "gpt2" else ["k_proj", "down_proj", "o_proj"]
    return {
        "sql": tuned(name, tmp_path / "sql", target_modules=linears[:2], use_rslora=True),
        "chat": tuned(name, tmp_path / "chat", target_modules=[*linears[1:], "lm_head"], r=7),
    }


def compiled(name, tmp_path, adapters, **options):
    folders = {label: own.folder for label, own in adapters.items()}
    options = {"switchable_adapters": folders, "capacity": 64, **options}
    return attnc.compile(tiny(name).spec, tmp_path / "out", **options)


@pytest.mark.parametrize(
    ("name", "options", "tolerance"),
    [
        ("llama", {}, 1e-4),
        ("gpt2", {"form": "gqa"}, 1e-4),
        ("gemma2", {"contrib": True}, 1e-4),
        ("qwen3", {"quant": "int8"}, 0.1),
        ("gemma3", {"dtype": "f16"}, 0.02),
    ],
)
def test_stock_genai_switches_between_them(tmp_path, name, options, tolerance):
    import onnxruntime_genai as og

    own = pair(name, tmp_path)
    folder = compiled(name, tmp_path, own, **options).folder
    onnx.checker.check_model(folder / "model.onnx")
    model = og.Model(str(folder))
    adapters = og.Adapters(model)
    for label in own:
        adapters.load(str(folder / f"{label}.onnx_adapter"), label)
    for label in ("sql", None, "chat"):
        generator = og.Generator(model, og.GeneratorParams(model))
        if label:
            generator.set_active_adapter(adapters, label)
        expected = (own[label] if label else tiny(name)).logits(IDS)
        if label:
            assert rms((expected - tiny(name).logits(IDS))[-2:]) > 2 * tolerance
        for tokens, want in ((IDS[:-1], expected[-2]), (IDS[-1:], expected[-1])):
            generator.append_tokens(np.array(tokens, np.int32))
            assert rms(generator.get_logits()[0, -1] - want) < tolerance
        del generator


def test_two_on_one_generator_are_refused(tmp_path):
    import onnxruntime_genai as og

    folder = compiled("llama", tmp_path, pair("llama", tmp_path)).folder
    model = og.Model(str(folder))
    adapters, generator = og.Adapters(model), og.Generator(model, og.GeneratorParams(model))
    for label in ("sql", "chat"):
        adapters.load(str(folder / f"{label}.onnx_adapter"), label)
        generator.set_active_adapter(adapters, label)
    with pytest.raises(RuntimeError, match="only_one_adapter_may_be_active"):
        generator.append_tokens(IDS)
    del generator


def test_the_driver_takes_one_by_name(tmp_path):
    own = pair("llama", tmp_path)
    folder = compiled("llama", tmp_path, own, io="explicit").folder
    for label, source in ((None, tiny("llama")), *own.items()):
        found = attnc.Driver(folder, threads=1, adapter=label).step([IDS])[0]
        np.testing.assert_allclose(found, source.logits(IDS)[-1], atol=1e-3)
    with pytest.raises(attnc.AttncError, match="sql"):
        attnc.Driver(folder, adapter="sequel")


@pytest.mark.parametrize(
    ("name", "modules"),
    [("qwen3_5_text", ["in_proj_qkv", "out_proj"]), ("qwen3_moe", ["q_proj", "o_proj"])],
)
def test_beside_recurrent_layers_and_experts(tmp_path, name, modules):
    own = tuned(name, tmp_path / "own", target_modules=modules)
    driver = attnc.Driver(compiled(name, tmp_path, {"own": own}).folder, threads=1, adapter="own")
    np.testing.assert_allclose(driver.step([IDS])[0], own.logits(IDS)[-1], atol=1e-3)


def test_verify_checks_each_and_notices_a_wrong_file(tmp_path, capsys):
    own, out = pair("llama", tmp_path), tmp_path / "out"
    flags = [
        "--switchable-adapter",
        own["sql"].folder,
        "--switchable-adapter",
        f"talk={own['chat'].folder}",
    ]
    assert (
        command(capsys, "compile", tiny("llama").spec, "-o", out, "--capacity", 64, *flags)[0] == 0
    )
    assert attnc.verify(out).passed
    (out / "talk.onnx_adapter").write_bytes((out / "sql.onnx_adapter").read_bytes())
    outcomes = attnc.verify(out).outcomes
    failed = {outcome.scenario for outcome in outcomes if not outcome.passed}
    assert failed and failed == {o.scenario for o in outcomes if o.scenario.endswith("with talk")}


def test_adding_or_removing_one_keeps_the_data_file(tmp_path):
    own = pair("llama", tmp_path)
    compiled("llama", tmp_path, own, quant="int4")
    assert (
        "model.onnx.data"
        not in compiled("llama", tmp_path, {"sql": own["sql"]}, quant="int4").written
    )
    assert [file.name for file in (tmp_path / "out").glob("*_adapter")] == ["sql.onnx_adapter"]
    assert "model.onnx.data" not in compiled("llama", tmp_path, {}, quant="int4").written


def test_graph_capture_is_refused_as_it_would_replay_the_base_model(tmp_path):
    adapters = {"own": tuned("llama", tmp_path / "own").folder}
    options = {"provider": "cuda", "dtype": "f16", "ort": "1.32", "needs": ["graph_capture"]}
    with pytest.raises(attnc.AttncError, match="miss an adapter"):
        attnc.compile(tiny("llama").spec, tmp_path / "out", switchable_adapters=adapters, **options)


def test_compiling_again_follows_a_change_to_an_adapters_config_alone(tmp_path):
    own = {"sql": tuned("llama", tmp_path / "sql")}
    compiled("llama", tmp_path, own)
    change_json(own["sql"].folder / "adapter_config.json", lambda c: c.update(lora_alpha=0))
    driver = attnc.Driver(compiled("llama", tmp_path, own).folder, adapter="sql")
    np.testing.assert_allclose(driver.step([IDS])[0], tiny("llama").logits(IDS)[-1], atol=1e-4)
