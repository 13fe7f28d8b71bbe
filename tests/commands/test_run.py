import io
import json
import sys

import pytest

import attnc
from attnc.runtime.chat import text
from attnc.runtime.genai_session import GenaiSession
from tests.support.built import built, change_json, command, copy
from tests.support.kv import refusal, transcript
from tests.support.prompts import in_run
from tests.support.tiny import tiny
from tests.support.tiny_tokenizer import BOS


@pytest.fixture(scope="module")
def tokenizer():
    import transformers

    return transformers.AutoTokenizer.from_pretrained(tiny("gemma3").folder)


def greedy(ids, count):
    return tiny("gemma3").greedy(ids, count)


def spelt(tokens):
    session = GenaiSession(built("gemma3"))
    return "".join(map(text.tokenizer_of(session).create_stream().decode, tokens))


def chat(tokenizer, prompt, before=()):
    turns = [*before, {"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]


def test_a_spec_is_compiled_once_and_answers_in_its_template(
    tokenizer, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    want = spelt(greedy(chat(tokenizer, 'é "hi"'), 12))
    assert want
    arguments = ["run", tiny("gemma3").spec, 'é "hi"', "--max-tokens", 12]
    status, reply, notes = command(capsys, *arguments)
    assert (status, reply) == (0, f"{want}\n")
    assert "compiled" in notes
    assert command(capsys, *arguments) == (0, reply, "")


@pytest.mark.parametrize("add_bos", [False, True])
def test_without_a_template_the_prompt_is_completed(add_bos, tokenizer, tmp_path):
    folder = copy(built("gemma3"), tmp_path)
    settings = {"chat_template": None, "add_bos_token": add_bos}
    config = json.loads((folder / "tokenizer_config.json").read_text()) | settings
    del config["chat_template"]
    (folder / "chat_template.jinja").unlink()
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    ids = [BOS] * add_bos + tokenizer.encode("once upon", add_special_tokens=False)
    assert in_run(folder, [[{"content": "once upon"}]]) == [ids]
    assert "".join(attnc.run(folder, "once upon", max_tokens=5)) == spelt(greedy(ids, 5))


def test_a_template_in_its_own_file_is_used(tmp_path, tokenizer):
    folder = copy(built("gemma3"), tmp_path)
    (folder / "chat_template.jinja").write_text("Q{{ messages[0]['content'] }}A")
    ids = tokenizer.encode("QxA", add_special_tokens=False)
    assert "".join(attnc.run(folder, "x", max_tokens=5)) == spelt(greedy(ids, 5))


@pytest.mark.parametrize("options", [{}, {"without": ("ring",)}], ids=["ring", "full"])
def test_each_turn_of_a_chat_follows_the_whole_conversation(tokenizer, options):
    """The cache is kept, cut back or built again, by what the new ids share with it."""
    conversation = attnc.Chat(built("gemma3", capacity=512, **options), system="Be brief.")
    before = [{"role": "system", "content": "Be brief."}]
    for prompt in ("one", "two é", "three", "four"):
        want = greedy(chat(tokenizer, prompt, before), 6)
        assert "".join(conversation.send(prompt, max_tokens=6)) == spelt(want)
        answer = tokenizer.decode(want, skip_special_tokens=True)
        before += [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
        assert conversation.messages == before
        refusal(conversation.send, "x" * 512)


def test_without_a_prompt_each_line_of_input_is_a_turn(monkeypatch, capsys):
    folder = built("gemma3", capacity=512)
    conversation = attnc.Chat(folder, system="S")
    want = "".join("".join(conversation.send(turn, max_tokens=4)) + "\n" for turn in ("a", "b"))
    monkeypatch.setattr(sys, "stdin", io.StringIO("\ufeffa\r\n\nb"))
    assert command(capsys, "run", folder, "--system", "S", "--max-tokens", 4) == (0, want, "")


def test_sampling_is_asked_for_and_then_takes_the_folders_defaults(tmp_path, capsys):
    folder = copy(built("gemma3"), tmp_path)

    def reply(*flags):
        status, said, _ = command(capsys, "run", folder, "hi", "--max-tokens", 12, *flags)
        assert status == 0
        return said

    plain = reply()
    hot = {"do_sample": True, "temperature": 9.0, "repetition_penalty": 2.0}
    change_json(folder / "genai_config.json", lambda config: config["search"].update(hot))
    assert reply() == reply("--temperature", 0, "--repetition-penalty", 1) == plain
    assert reply("--top-k", 1, "--repetition-penalty", 1) == plain
    assert reply("--sample", "--seed", 1) == reply("--temperature", 9, "--seed", 1) != plain
    assert reply("--sample", "--seed", 1) != reply("--sample", "--seed", 2)


def test_a_reply_ends_at_the_capacity_or_at_a_stop_token(tokenizer, tmp_path):
    ids = chat(tokenizer, "x" * 40)
    reply = greedy(ids, 64 - len(ids) + 1)
    assert "".join(attnc.run(built("gemma3"), "x" * 40)) == spelt(reply)

    folder = copy(built("gemma3"), tmp_path)
    change_json(
        folder / "genai_config.json", lambda c: c["model"].update(eos_token_id=[1, reply[3]])
    )
    assert "".join(attnc.run(folder, "x" * 40)) == spelt(reply[: reply.index(reply[3])])


def test_mistakes(tmp_path, snapshot, monkeypatch):
    folder = copy(built("gemma3"), tmp_path)
    told = [
        ("no such model", refusal(attnc.run, tmp_path / "none", "hi")),
        ("a long prompt", refusal(attnc.run, folder, "x" * 64)),
        ("an override", refusal(attnc.run, folder, "hi", form="internal")),
        ("no tokens", refusal(attnc.run, folder, "hi", max_tokens=0)),
        ("an empty nucleus", refusal(attnc.run, folder, "hi", top_p=0)),
        ("not text", refusal(attnc.run, folder, "caf\udce9")),
        ("speculation", refusal(attnc.run, folder, "hi", speculate=True)),
        ("a graph", refusal(attnc.run, folder / "model.onnx", "hi")),
    ]
    change_json(folder / "tokenizer_config.json", lambda config: config.pop("chat_template"))
    (folder / "chat_template.jinja").unlink()
    told.append(("nothing to complete", refusal(attnc.run, folder, "")))
    told.append(("no template", refusal(attnc.run, folder, "hi", system="Be brief.")))
    data = folder / "model.onnx.data"
    data.write_bytes(b"\xff" * data.stat().st_size)
    told.append(("NaN weights", refusal(lambda: [*attnc.run(folder, "hi")])))
    (folder / "tokenizer.json").unlink()
    told.append(("no tokenizer", refusal(attnc.run, folder, "hi")))
    monkeypatch.setitem(sys.modules, "onnxruntime_genai", None)
    told.append(("no genai", refusal(attnc.run, folder, "hi")))
    snapshot(transcript(told))


def test_two_clips_are_wrong_usage(capsys):
    assert command(capsys, "run", "x", "hi", "--audio", "a", "--audio", "b")[0] == 2
