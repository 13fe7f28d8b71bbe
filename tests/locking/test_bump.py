import pytest

import attnc
from attnc.commands.plan import plan
from tests.support.built import command
from tests.support.handmade import contents
from tests.support.kv import refusal

TWO = """\
# Was "1.27" — für alle.
target cpu { ort   =   "1.27" }  # "1.27" until the fix
target gpu {
  provider = cuda, dtype = f16,
  ort = "1.27",
}
"""


@pytest.fixture
def spec(handmade):
    handmade.edit('target cpu { ort = "1.32" }\n', TWO)
    return handmade


def changed(result, target):
    return {".".join(c.path): (c.before, c.after) for c in result.changes if c.target == target}


def test_from_1_27_to_1_28_cuda_goes_maskless_and_to_flash_with_fewer_nodes(spec):
    before = contents(spec.root)
    found = changed(attnc.bump(spec.spec, ort="1.28"), "gpu")
    assert found["attention.all.form"] == ("external", "maskless")
    assert found["attention.all.kernels.prefill"] == ("memory-efficient", "Flash")
    old, new = found["graphs.model.onnx.nodes"]
    assert new < old and contents(spec.root) == before


def test_it_prints_features_workarounds_abilities_and_bytes(spec, capsys):
    spec.edit("mask = k <= q }", "mask = k <= q and q - k < 8, softcap = 5 }")
    spec.edit("kv 1", "kv 1\nfeature capped = supports(softcap_mask)")
    spec.edit('"1.27" }', '"1.26" }')
    status, out, _ = command(capsys, "bump", spec.spec, "--ort", "1.30", "--target", "cpu")
    assert status == 0 and "target gpu" not in out
    for line in (
        "ort: 1.26 -> 1.30",
        "features.capped: off -> on",
        "abilities.rewind: lost",
        "cache_bytes: 16384 -> 2048 (16.0 KiB -> 2.0 KiB)",
        "attention.all.workarounds.softcap_mask: retired (was plain_attention until ORT 1.27)",
    ):
        assert f"  {line}\n" in out


def test_operator_counts_are_given_on_request(spec, capsys):
    brief, full = (
        command(capsys, "bump", spec.spec, "--ort", "1.28", *flag)[1]
        for flag in ([], ["--verbose"])
    )
    assert "onnx.nodes" in brief and "onnx.operators" not in brief and "--verbose" in brief
    assert "onnx.operators" in full and "--verbose" not in full


def test_a_pin_that_changes_nothing_says_so(handmade):
    assert "already has that pin" in str(attnc.bump(handmade.spec, ort="1.32"))
    assert "the plan stays as it is" in str(attnc.bump(handmade.spec, ort="1.31"))


@pytest.mark.parametrize("ending", ["\n", "\r\n", "mixed"], ids=["lf", "crlf", "mixed"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_write_edits_the_pins_and_no_other_byte(spec, encoding, ending):
    def saved(text):
        ended = text.replace("\n", "\r\n", 5) if ending == "mixed" else text.replace("\n", ending)
        return ended.encode(encoding)

    text = spec.spec.read_text()
    spec.spec.write_bytes(saved(text))
    spec.spec.chmod(0o640)
    attnc.bump(spec.spec, ort="1.31.1", write=True)
    expected = text.replace('"1.27" }', '"1.31.1" }').replace('"1.27",', '"1.31.1",')
    assert spec.spec.read_bytes() == saved(expected)
    assert spec.spec.stat().st_mode & 0o777 == 0o640
    assert attnc.check(spec.spec, locked=True).ok


def test_write_moves_one_target_through_a_link(spec, capsys):
    link, text = spec.root / "link.kv", spec.spec.read_text()
    link.symlink_to(spec.spec)
    assert command(capsys, "bump", link, "--ort", "1.28", "--target", "gpu", "--write")[0] == 0
    assert link.is_symlink() and spec.spec.read_text() == text.replace('"1.27",', '"1.28",')
    assert attnc.check(link, locked=True).ok


@pytest.fixture
def shared(spec):
    spec.edit('"1.27" }', "pin }")
    spec.edit('"1.27",', "(pin),")
    spec.edit("kv 1", "kv 1\nlet pin = 1.27.0")
    return spec


def test_write_follows_a_let(shared):
    text = shared.spec.read_text()
    attnc.bump(shared.spec, ort="1.28", write=True)
    assert shared.spec.read_text() == text.replace("1.27.0", '"1.28"')


def test_one_target_of_a_shared_pin(shared, refused):
    with refused():
        attnc.bump(shared.spec, ort="1.28", target="gpu", write=True)


def test_a_computed_pin(spec, refused):
    spec.edit('"1.27",', 'if true then "1.27" else "1.26",')
    assert changed(attnc.bump(spec.spec, ort="1.28"), "gpu")["ort"] == ("1.27", "1.28")
    with refused():
        attnc.bump(spec.spec, ort="1.28", write=True)


def test_no_release(spec, refused):
    with refused():
        attnc.bump(spec.spec)


def test_a_refused_pin_changes_nothing(spec, capsys):
    attnc.lock(spec.spec)
    before = contents(spec.root)
    assert command(capsys, "bump", spec.spec, "--ort", "1.24", "--write")[0] == 1
    assert command(capsys, "bump", spec.spec, "--ort", "1.28", "--write", "--form", "gqa")[0] == 2
    assert contents(spec.root) == before


def test_the_spec_is_put_back_if_the_lock_cannot_be_made(spec):
    spec.edit('"1.27",', '"1.24",')
    before = contents(spec.root)
    with pytest.raises(attnc.AttncError, match="no Attention kernel"):
        attnc.bump(spec.spec, ort="1.28", target="cpu", write=True)
    assert contents(spec.root) == before


def test_lowering_a_pin_is_said(spec, snapshot):
    assert attnc.bump(spec.spec, ort="1.28").warnings == ()
    spec.edit('"1.27" }', '"1.32" }')
    [warning] = attnc.bump(spec.spec, ort="1.28").warnings
    snapshot(warning)


def test_a_pin_that_genai_cannot_drive_is_not_locked(tmp_path, snapshot):
    spec = attnc.init("gemma4.kv", tmp_path / "gemma4.kv")
    text = spec.read_text().partition("target cuda")[0]
    spec.write_text(text)
    attnc.lock(spec)
    before = contents(tmp_path)
    assert "genai cannot drive" in str(attnc.bump(spec, ort="1.30").warnings[0])
    snapshot(refusal(attnc.bump, spec, ort="1.30", write=True))
    assert contents(tmp_path) == before

    spec.write_text(text.replace("1.32", "1.30"))
    assert "genai cannot drive" in refusal(attnc.lock, spec)
    assert not attnc.check(spec, locked=True).ok

    spec.write_text(text.replace("dtype = f32", "dtype = f32, io = explicit"))
    assert "genai" not in str(attnc.bump(spec, ort="1.30", write=True).warnings)
    assert attnc.check(spec, locked=True).ok and plan(spec).io == "explicit"
