"""`verify` and `profile` on folders that onnxruntime-genai's own model builder wrote."""

import onnx_ir as ir
import onnxruntime
import pytest

import attnc
from attnc.runtime.genai_session import GenaiSession
from attnc.verification.results import Outcome, Verification
from tests.support import prompts
from tests.support.builder import exported
from tests.support.built import built, change_json, command, copy
from tests.support.kv import refusal, transcript
from tests.support.tiny import tiny


def verified(folder, name):
    return attnc.verify(folder, weights=tiny(name).folder)


def failed(result):
    return {outcome.scenario for outcome in result.outcomes if not outcome.passed}


def with_window(folder, tmp_path, window):
    folder = copy(folder, tmp_path)
    model = ir.load(folder / "model.onnx")
    for node in model.graph:
        if node.op_type == "GroupQueryAttention":
            node.attributes.add(ir.AttrInt64("local_window_size", window))
    ir.save(model, folder / "model.onnx")
    change_json(folder / "genai_config.json", lambda c: c["model"]["decoder"].pop("sliding_window"))
    return folder


def test_the_builders_qwen2_passes():
    result = verified(exported("qwen2"), "qwen2")
    assert result.passed
    ran = {outcome.scenario for outcome in result.outcomes if outcome.positions}
    assert ran >= {"long prompt", "long second turn", "rewind", "padded batch"}


def test_a_quantised_export_is_judged_by_its_divergence():
    assert verified(exported("qwen2", "int4"), "qwen2").quantised


def test_the_builders_mistral_has_lost_its_window(capsys):
    arguments = ["verify", exported("mistral"), "--weights", tiny("mistral").folder]
    status, table, _ = command(capsys, *arguments)
    assert status == 1
    assert "config.json has a window of 8, and the model has none." in table
    verdicts = {line[:26].strip(): line.split()[-1] for line in table.splitlines() if line}
    assert verdicts["decode past the window"] == verdicts["window size"] == "FAIL"
    assert verdicts["prompt ids"] == "ok"


@pytest.mark.parametrize(("window", "told"), [(8, None), (9, "and the model one of 9.")])
def test_the_window_is_read_from_the_graph(tmp_path, window, told):
    result = verified(with_window(exported("mistral"), tmp_path, window), "mistral")
    assert ("window size" in failed(result)) == (not result.passed) == bool(told)
    assert not told or told in str(result)


def test_a_graph_that_the_installed_release_gets_wrong(tmp_path, monkeypatch):
    monkeypatch.setattr(onnxruntime, "__version__", "1.23.2")
    result = verified(with_window(exported("mistral"), tmp_path, 8), "mistral")
    assert failed(result) == {"known faults"}
    assert "gqa_window" in str(result)


def test_a_pad_id_that_is_a_stop_token_is_told(tmp_path):
    folder = copy(exported("qwen2"), tmp_path)
    change_json(folder / "genai_config.json", lambda c: c["model"].update(pad_token_id=1))
    result = verified(folder, "qwen2")
    assert result.passed
    assert "The pad id, 1, is also a stop token." in str(result)


def test_a_scenario_that_raises_is_a_failed_row(monkeypatch):
    monkeypatch.setattr(GenaiSession, "_force", lambda *_: [][0])
    result = verified(exported("qwen2"), "qwen2")
    assert failed(result) == {"padded batch"}
    assert "list index out of range" in str(result)


def test_a_folder_that_genai_cannot_load_fails(tmp_path):
    folder = copy(exported("qwen2"), tmp_path)
    change_json(folder / "genai_config.json", lambda c: c["model"].update(type="unheard_of"))
    assert failed(verified(folder, "qwen2")) == {"loading"}


def test_other_prompt_ids_fail(tmp_path):
    """Whatever the tolerance for logits. Here genai keeps a line end that transformers drops."""
    checkpoint = copy(tiny("llama").folder, tmp_path, "checkpoint")
    folder = copy(built("llama"), tmp_path)
    template = "{% for m in messages %}\n{{ m.content }}{% endfor %}"
    for each in (checkpoint, folder):
        change_json(each / "tokenizer_config.json", lambda c: c.update(chat_template=template))
    result = attnc.verify(folder, weights=checkpoint, tolerance=100)
    assert failed(result) == {"prompt ids"}
    assert "onnxruntime-genai gives ['\\n', 'W', 'h', 'y'] at token 0" in str(result)


@pytest.mark.parametrize(
    ("tokenizer", "template", "told"),
    [
        ({"nfc": True}, prompts.PLAIN, "with accents as characters of their own"),
        (
            {},
            "{{ messages | map(attribute='tool_calls', default='') | join }}.",
            "a tool call",
        ),
        ({}, "{% for m in messages %}{{ m.reasoning_content }}.{% endfor %}", "with `reasoning`"),
    ],
    ids=["accents", "tools", "reasoning"],
)
def test_a_copied_template_that_genai_reads_otherwise_fails(handmade, tokenizer, template, told):
    prompts.save(handmade, prompts.byte_level(**tokenizer), chat_template=template)
    folder = attnc.compile(handmade.spec, handmade.out).folder
    assert attnc.verify(folder, weights=handmade.folder, spec=handmade.spec).passed
    folder = prompts.with_the_checkpoints_files(handmade)
    result = attnc.verify(folder, weights=handmade.folder, spec=handmade.spec)
    assert [outcome.scenario for outcome in result.outcomes if not outcome.passed] == ["prompt ids"]
    assert told in str(result)


def test_a_folder_that_would_not_stop_fails(tmp_path):
    folder = copy(exported("qwen2"), tmp_path)
    change_json(folder / "genai_config.json", lambda c: c["model"].update(eos_token_id=3))
    result = attnc.verify(folder, weights=tiny("qwen2").folder)
    assert "stop tokens" in [outcome.scenario for outcome in result.outcomes if not outcome.passed]
    assert "Add 1 to `eos_token_id`" in str(result)


@pytest.mark.parametrize("shared", [True, False])
def test_profile(tmp_path, shared):
    folder = copy(exported("qwen2"), tmp_path)
    search = {"past_present_share_buffer": shared}
    change_json(folder / "genai_config.json", lambda config: config["search"].update(search))
    result = attnc.profile(folder, length=20, tokens=3, threads=1)
    calls = {(each.phase, each.operator): each.calls for each in result.operators}
    assert calls["prefill", "GroupQueryAttention"] == calls["decode", "GroupQueryAttention"] == 2
    assert (result.length, result.cache_copied) == (20, not shared)


def test_mistakes(tmp_path, snapshot):
    folder, checkpoint = copy(exported("qwen2"), tmp_path), tiny("qwen2").folder
    told = [
        ("no checkpoint", refusal(attnc.verify, folder)),
        ("the graph", refusal(attnc.verify, folder / "model.onnx", weights=checkpoint)),
        ("the graph, to profile", refusal(attnc.profile, folder / "model.onnx")),
        ("no model", refusal(attnc.verify, tmp_path, weights=checkpoint)),
    ]
    (folder / "model.onnx").write_text("version https://git-lfs.github.com/spec/v1")
    told.append(("a broken graph", refusal(attnc.profile, folder).splitlines()[0]))
    snapshot(transcript(told))


@pytest.mark.parametrize(("error", "tolerance"), [(1.04e-3, 1e-3), (0.150001, 0.15), (1.3, 1.26)])
def test_a_failing_figure_prints_above_its_tolerance(error, tolerance):
    outcome = Outcome("prompt", "genai", 1, error, tolerance, 1.0)
    row = str(Verification("numpy", False, (outcome,), ())).splitlines()[1].split()
    assert row[-1] == "FAIL"
    assert float(row[-3]) > float(row[-2])
