import dataclasses
import json
import os
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest

import attnc
from attnc import manifest
from attnc.checkpoints import fingerprint
from attnc.checkpoints.tensors import open_checkpoint
from attnc.cli import main
from attnc.commands.plan import plan
from attnc.lowering.storage import Dense
from attnc.runtime.genai_session import GenaiSession
from attnc.runtime.libraries import genai
from tests.support.handmade import contents, random_tensors
from tests.support.parity import assert_parity, numpy_reference
from tests.support.tiny import tiny

DATA = "model.onnx.data"


def command_line(*arguments):
    with pytest.raises(SystemExit) as raised:
        main(["compile", *map(str, arguments)])
    return raised.value.code


@pytest.mark.parametrize("quant", ["none", "int4"])
def test_another_process_writes_the_same_bytes(handmade, quant):
    attnc.compile(handmade.spec, handmade.out, quant=quant)
    os.utime(handmade.file)
    script = f"""if True:
        import attnc, sys
        assert attnc.compile("model.kv", "out", quant={quant!r}).written == ()
        attnc.compile("model.kv", "again", quant={quant!r})
        assert not {{"torch", "transformers", "onnxruntime"}} & set(sys.modules)
    """
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    subprocess.run([sys.executable, "-c", script], cwd=handmade.root, env=environment, check=True)
    assert contents(handmade.root / "again") == contents(handmade.out)


@pytest.mark.parametrize("change", [{"form": "internal"}, {"ort": "1.25"}, {"capacity": 32}])
def test_a_new_form_pin_or_capacity_keeps_the_data_file(handmade, change):
    before = (attnc.compile(handmade.spec, handmade.out).folder / DATA).stat()
    assert attnc.compile(handmade.spec, handmade.out).written == ()
    compiled = attnc.compile(handmade.spec, handmade.out, **change)
    after = (handmade.out / DATA).stat()
    assert (after.st_ino, after.st_mtime_ns, after.st_nlink) == (
        before.st_ino,
        before.st_mtime_ns,
        1,
    )
    assert str(compiled).endswith(f"keeping {DATA}")
    fresh = attnc.compile(handmade.spec, handmade.root / "fresh", **change)
    assert contents(handmade.out) == contents(fresh.folder)


def test_one_changed_weight_rewrites_the_data_file(handmade, monkeypatch):
    monkeypatch.setattr(fingerprint, "_WORTH_REMEMBERING", 0)
    monkeypatch.setattr(fingerprint, "_SETTLED_NS", 0)
    attnc.compile(handmade.spec, handmade.out)
    assert contents(handmade.root / "cache")
    stat, data = handmade.file.stat(), bytearray(handmade.file.read_bytes())
    data[-4] ^= 1
    handmade.file.write_bytes(data)
    os.utime(handmade.file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert DATA in attnc.compile(handmade.spec, handmade.out).written


def test_an_older_data_file_of_the_same_size_is_rewritten(handmade):
    older = (attnc.compile(handmade.spec, handmade.root / "older").folder / DATA).read_bytes()
    handmade.save(random_tensors(seed=1))
    whole = contents(attnc.compile(handmade.spec, handmade.out).folder)
    stat = (handmade.out / DATA).stat()
    (handmade.out / DATA).write_bytes(older)
    os.utime(handmade.out / DATA, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert DATA in attnc.compile(handmade.spec, handmade.out).written
    assert contents(handmade.out) == whole


def test_the_fingerprint_follows_hidden_fields_and_the_code_not_the_place(handmade, monkeypatch):
    planned = plan(handmade.spec)

    def taken(folder=handmade.folder, storage=planned.storage):
        return fingerprint.fingerprint(open_checkpoint(folder, planned.model), storage)

    first = taken()
    assert taken(shutil.copytree(handmade.folder, handmade.root / "moved")) == first
    hidden = [("scale", float, dataclasses.field(default=1.0, repr=False))]
    scaled = dataclasses.make_dataclass("Scaled", hidden, bases=(Dense,), frozen=True)
    item = planned.storage.items[0]
    one, two = (
        dataclasses.replace(planned.storage, items=(scaled(**vars(item), scale=scale),))
        for scale in (1.0, 2.0)
    )
    assert taken(storage=one) != taken(storage=two)

    code = shutil.copytree(Path(fingerprint.__file__).parent, handmade.root / "code")
    monkeypatch.setattr(fingerprint, "__file__", str(code / "fingerprint.py"))
    assert taken() == first
    (code / "datafile.py").write_text("# It rounds otherwise.")
    assert taken() != first


@pytest.mark.parametrize("name", [DATA, "model.onnx", "genai_config.json"])
@pytest.mark.parametrize("fault", ["changed", "deleted"])
def test_a_damaged_folder_is_mended(handmade, name, fault):
    whole = contents(attnc.compile(handmade.spec, handmade.out).folder)
    file = handmade.out / name
    if fault == "deleted":
        file.unlink()
    else:
        file.write_bytes(whole[name][:-1] + b"?")
        later = file.stat().st_mtime + 1
        os.utime(file, (later, later))
    assert name in attnc.compile(handmade.spec, handmade.out).written
    (handmade.out / "genai_config.json.edited").unlink(missing_ok=True)
    assert contents(handmade.out) == whole


def test_from_links_to_a_moved_folder_of_links(handmade):
    def as_snapshot(folder):
        shutil.move(folder, blobs := handmade.root / f"{folder.name}-store" / "blobs")
        (snapshot := blobs.parent / "snapshots" / "one").mkdir(parents=True)
        for file in blobs.iterdir():
            (snapshot / file.name).symlink_to(f"../../blobs/{file.name}")
        return snapshot

    handmade.shard()
    checkpoint = as_snapshot(handmade.folder)
    model = attnc.compile(handmade.spec, handmade.out, weights=checkpoint)._plan.model
    assert not any(file.is_symlink() for file in handmade.out.iterdir())
    moved = handmade.out.rename(handmade.root / "modèle déplacé")
    onnx.checker.check_model(moved / "model.onnx", full_check=True)
    reference = numpy_reference(model, checkpoint)
    assert_parity(moved, reference, only=["prompt"])
    assert_parity(as_snapshot(moved), reference, only=["prompt"])


def test_a_data_file_beyond_2_gib_loads(handmade):
    # A table of zeros changes no logit, and pushes the other weights beyond 2 GiB.
    rows = 2**31 // (4 * 48) + 64
    handmade.edit(
        "let x = lookup(",
        f'let far = weight("far", [{rows}, 48])\n  let x = lookup(tokens, far) + lookup(',
    )
    data = handmade.file.read_bytes()
    length = int.from_bytes(data[:8], "little")
    header, body = json.loads(data[8 : 8 + length]), data[8 + length :]
    end = len(body) + rows * 48 * 2
    header["far"] = {"dtype": "BF16", "shape": [rows, 48], "data_offsets": [len(body), end]}
    text = json.dumps(header).encode()
    with handmade.file.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text + body)
        file.truncate(8 + len(text) + end)  # zeros, which take no room

    tracemalloc.start()
    try:
        compiled = attnc.compile(handmade.spec, handmade.out)
        assert tracemalloc.get_traced_memory()[1] < 100 << 20
        tracemalloc.stop()
        assert compiled._plan.storage.offsets["layers.0.gain"] > 2**31
        moved = handmade.out.rename(handmade.root / "moved")
        onnx.checker.check_model(moved / "model.onnx", full_check=True)
        handmade.edit("lookup(tokens, far) + ", "")
        handmade.save()
        assert_parity(moved, numpy_reference(handmade.model(), handmade.folder), only=["prompt"])
    finally:
        tracemalloc.stop()
        shutil.rmtree(handmade.root)


def test_tokenizer_files_are_copied_and_load(tmp_path):
    import transformers

    model = tiny("llama")
    written = contents(attnc.compile(model.spec, tmp_path).folder)
    assert written["tokenizer.json"] == (model.folder / "tokenizer.json").read_bytes()
    assert written["config.json"] == (model.folder / "config.json").read_bytes()
    text = "Why is the sky blue?"
    found = genai().Tokenizer(GenaiSession(tmp_path).model).encode(text)
    assert list(found) == transformers.AutoTokenizer.from_pretrained(model.folder).encode(text)


def test_each_stop_token_stops_genai(handmade):
    handmade.json("config.json", eos_token_id=2)
    handmade.json("generation_config.json", eos_token_id=[2, 5])
    session = GenaiSession(attnc.compile(handmade.spec, handmade.out).folder)
    assert isinstance(session.pad, int) and session.pad not in (2, 5)
    for token, stops in ((2, True), (5, True), (6, False)):
        generator = genai().Generator(session.model, genai().GeneratorParams(session.model))
        generator.append_tokens([7, 8])
        logits = np.zeros_like(generator.get_logits())
        logits[..., token] = 1
        generator.set_logits(logits)
        generator.generate_next_token()
        assert generator.is_done() == stops


def test_no_weights_writes_the_same_graph(handmade):
    graph = contents(attnc.compile(handmade.spec, handmade.out).folder)["model.onnx"]
    bare = handmade.root / "bare"
    attnc.compile(handmade.spec, bare, no_weights=True, weights="owner/absent")
    assert sorted(contents(bare)) == ["attnc.json", "genai_config.json", "model.onnx"]
    assert contents(bare)["model.onnx"] == graph
    assert manifest.read(bare)["weights"] is None


def test_replacing_another_precision_is_said(handmade):
    attnc.compile(handmade.spec, handmade.out, quant="int4")
    assert "int4 build" in str(attnc.compile(handmade.spec, handmade.out).warnings[-1])


def test_no_checkpoint(handmade, refused):
    handmade.edit('  weights = "checkpoint"\n', "")
    with refused():
        attnc.compile(handmade.spec, handmade.out)


@pytest.mark.parametrize("text", [None, "{}", '{"format": 99}'], ids=["none", "foreign", "newer"])
def test_reading_a_bad_manifest(handmade, refused, text):
    if text:
        (handmade.folder / manifest.FILE).write_text(text)
    with refused():
        manifest.read(handmade.folder)


def test_the_command_line(handmade, monkeypatch, capsys):
    monkeypatch.chdir(handmade.root)
    handmade.save(handmade.tensors | {"tower.weight": np.zeros(1, np.float32)})
    assert command_line("model.kv", "--quant", "int4") == 0
    printed = capsys.readouterr()
    assert "MatMulNBits" in printed.out and "no images" in printed.out
    assert printed.out.endswith(f"Wrote out{os.sep}model\n")
    assert printed.err.startswith("warning: the checkpoint has no tokenizer files")
    assert "Writing weights" not in printed.err

    handmade.file.write_bytes(b"")
    assert command_line("model.kv") == 1
    assert command_line("model.kv", "--all-targets", "--target", "cpu") == 2


def test_a_terminal_gets_a_progress_bar(handmade, monkeypatch, capsys):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    attnc.compile(handmade.spec, handmade.out)
    assert "Writing weights" in capsys.readouterr().err


def test_all_targets(handmade):
    handmade.edit(
        "target cpu", 'target gpu { provider = cuda, ort = "1.32", dtype = f16 }\ntarget cpu'
    )
    assert command_line(handmade.spec, "--all-targets", "-o", handmade.out) == 0
    dtypes = {f.name: manifest.read(f)["contract"]["dtype"] for f in handmade.out.iterdir()}
    assert dtypes == {"gpu": "f16", "cpu": "f32"}
    with pytest.raises(attnc.AttncError, match=r"name one model, such as .*cpu or .*gpu"):
        attnc.Driver(handmade.out)

    with pytest.raises(attnc.AttncError, match="bf16"):  # only the second target is refused
        attnc.compile_all(handmade.spec, handmade.root / "none", dtype="bf16")
    assert not (handmade.root / "none").exists()
