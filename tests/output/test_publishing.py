"""The folder is ready to upload."""

import json
import re
import shutil

import pytest
import yaml

import attnc
from attnc import manifest
from tests.support.built import command
from tests.support.handmade import contents, random_tensors


@pytest.fixture
def tuned(handmade):
    """A checkpoint as a trainer saves it, and a spec of two files that has its full path."""
    where = str(handmade.folder)
    handmade.json("config.json", _name_or_path=where, text_config={"_name_or_path": where})
    handmade.json("tokenizer_config.json", name_or_path=where, vocab_file=f"{where}/vocab.json")
    (handmade.folder / "LICENSE.txt").write_text("Terms.")
    (handmade.folder / "license.py").write_text("not a licence")
    card = "\ufeff---\r\nlicense: other\r\nlicense_name: 'a: b'\r\ntags: [x]\r\n---\r\n# Tuned"
    (handmade.folder / "README.md").write_bytes(card.encode())
    (handmade.root / "parts").mkdir()
    shared = f"kv 1\nlet place = {json.dumps(where)}\nfeature shifted = true\n"
    (handmade.root / "parts/ours.kv").write_text(shared)
    handmade.edit("kv 1", "kv 1\nimport parts.ours")
    handmade.edit('"checkpoint"', "place")
    handmade.edit("offset = 1", "offset = if shifted then 1 else 0")
    return handmade


def front_matter(folder):
    return yaml.safe_load((folder / "README.md").read_text().split("---\n")[1])


def test_it_has_the_config_licence_card_and_spec_and_no_path(tuned):
    attnc.compile(tuned.spec, tuned.out, weights=tuned.folder, quant="int8")
    written = contents(tuned.out)
    assert sorted(written) == manifest.read(tuned.out)["files"] and "license.py" not in written
    assert written["LICENSE.txt"] == b"Terms."
    assert json.loads(written["config.json"])["_name_or_path"] == "checkpoint"
    assert written["spec/model.kv"] == tuned.spec.read_bytes()
    assert [name for name, data in written.items() if tuned.root.name.encode() in data] == []
    matter = front_matter(tuned.out)
    assert (matter["license"], matter["license_name"]) == ("other", "a: b")
    assert "base_model" not in matter


def test_the_cards_call_builds_the_same_model(tuned, monkeypatch):
    attnc.compile(tuned.spec, tuned.out, quant="int8", features={"shifted": False})
    call = re.search(r"attnc\.compile\(.*", (tuned.out / "README.md").read_text())[0]
    shutil.copytree(tuned.folder, tuned.out / "checkpoint")
    monkeypatch.chdir(tuned.out)
    again = contents(eval(call).folder)
    assert again == {name: (tuned.out / name).read_bytes() for name in again}


def test_verify_needs_only_the_folder_and_the_checkpoint(tuned, monkeypatch):
    attnc.compile(tuned.spec, tuned.out, features={"shifted": False})
    moved = tuned.out.rename(tuned.root / "moved")
    tuned.spec.unlink()
    shutil.rmtree(tuned.root / "parts")
    assert attnc.verify(moved, reference="numpy").passed

    monkeypatch.setenv("XDG_CACHE_HOME", str(tuned.root / "another machine"))
    with pytest.raises(attnc.AttncError, match="--weights"):
        attnc.verify(moved, reference="numpy")
    assert attnc.verify(moved, reference="numpy", weights=tuned.folder).passed
    tuned.save(random_tensors(seed=1))
    assert not attnc.verify(moved, reference="numpy", weights=tuned.folder).passed


@pytest.mark.parametrize("name", ["README.md", "LICENSE.txt", "config.json", "spec/parts/ours.kv"])
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_file_that_the_user_wrote_or_edited_stays(tuned, name, when):
    if when == "after":
        attnc.compile(tuned.spec, tuned.out)
    (tuned.out / name).parent.mkdir(parents=True, exist_ok=True)
    (tuned.out / name).write_text("mine")
    assert name in " ".join(attnc.compile(tuned.spec, tuned.out, quant="int8").notes)
    assert ("spec" in manifest.read(tuned.out)) != name.startswith("spec")
    attnc.compile(tuned.spec, tuned.out)
    assert contents(tuned.out)[name] == b"mine"


def test_nothing_is_written_or_removed_through_a_link(tuned):
    attnc.compile(tuned.spec, tuned.out)
    elsewhere = (tuned.out / "spec").rename(tuned.root / "elsewhere")
    (tuned.out / "spec").symlink_to(elsewhere)
    before = contents(elsewhere)
    tuned.edit("positions = 64", "positions = 32")
    attnc.compile(tuned.spec, tuned.out)
    assert contents(elsewhere) == before and (tuned.out / "spec").is_symlink()


def test_names_stay_text_in_the_card(handmade):
    name = "<b>[x](y) *z*"
    spec = handmade.spec.rename(handmade.root / "a ``` b.kv")
    attnc.compile(spec, handmade.out, weights=handmade.folder.rename(handmade.root / name))
    card = (handmade.out / "README.md").read_text()
    assert r"# \<b\>\[x\](y) \*z\* for" in card
    assert all(
        line.startswith("    ") for line in card.splitlines() if name in line or "a `" in line
    )
    assert attnc.verify(handmade.out, reference="numpy").passed


@pytest.mark.parametrize("card", ["", "---\n[\n---", "---\n- a\n---", "---\nlicense: {a: b}\n---"])
def test_a_checkpoints_odd_card_declares_nothing(handmade, card):
    (handmade.folder / "README.md").write_text(card)
    assert "license" not in front_matter(attnc.compile(handmade.spec, handmade.out).folder)


def test_an_empty_folder_name_is_refused(handmade, monkeypatch, capsys):
    monkeypatch.chdir(handmade.root)
    before = contents(handmade.root)
    for flags in (["-o", ""], ["-o", " ", "--all-targets"]):
        status, _, message = command(capsys, "compile", "model.kv", *flags)
        assert status == 1 and "-o ." in message
    assert contents(handmade.root) == before
