"""A compile with nothing to do builds nothing, and any change is still noticed."""

import hashlib
import shutil

import pytest

import attnc
from attnc import manifest
from attnc.checkpoints import fingerprint, tensors
from attnc.output import contents as writer
from tests.support.handmade import contents, random_tensors


@pytest.fixture
def built(handmade):
    (handmade.root / "parts.kv").write_text("kv 1\n")
    handmade.edit("kv 1", "kv 1\nimport parts")
    handmade.json("generation_config.json", eos_token_id=1)
    handmade.out.mkdir()
    (handmade.out / "README.md").write_text("mine")
    return attnc.compile(handmade.spec, handmade.out)


def test_nothing_is_built_and_the_same_is_said(handmade, built, monkeypatch):
    monkeypatch.delattr(writer, "write")
    again = attnc.compile(handmade.spec, handmade.out)
    assert again.written == () and built.warnings and "README.md" in built.notes[-1]
    assert (again.notes, again.warnings) == (built.notes, built.warnings)


CHANGES = {
    "a comment in the spec": lambda h: h.edit("kv 1", "kv 1\n# Ours."),
    "a comment in an import": lambda h: (h.root / "parts.kv").write_text("kv 1\n# Ours.\n"),
    "the weights": lambda h: h.save(random_tensors(seed=1)),
    "a config": lambda h: h.json("generation_config.json", eos_token_id=2),
    "a new licence": lambda h: (h.folder / "LICENSE").write_text("Terms."),
    "a damaged graph": lambda h: (h.out / "model.onnx").write_text("cut"),
    "a missing data file": lambda h: (h.out / "model.onnx.data").unlink(),
    "the user's card, deleted": lambda h: (h.out / "README.md").unlink(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_gives_what_a_first_compile_would(handmade, built, change):
    CHANGES[change](handmade)
    copy = shutil.copytree(handmade.out, handmade.root / "copy")
    assert attnc.compile(handmade.spec, handmade.out).written
    assert contents(handmade.out) == contents(attnc.compile(handmade.spec, copy).folder)


@pytest.mark.parametrize("quant", ["none", "int4", "int8_fast"])
def test_the_data_file_is_hashed_once_as_it_is_written(handmade, quant, monkeypatch):
    monkeypatch.setattr(tensors, "BLOCK_ELEMENTS", 100)
    monkeypatch.setattr(fingerprint, "_WORTH_REMEMBERING", 0)
    attnc.compile(handmade.spec, handmade.out, quant=quant)
    data = handmade.out / "model.onnx.data"
    digest = hashlib.sha256(content := data.read_bytes()).hexdigest()
    assert manifest.read(handmade.out)["data_sha256"] == digest
    with monkeypatch.context() as unread:
        unread.delattr(hashlib, "file_digest")
        assert fingerprint.file_digest(data) == digest
    data.write_bytes(content[::-1])
    assert fingerprint.file_digest(data) != digest
