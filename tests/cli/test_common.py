import os
import pty
import shutil
import subprocess
import sys

import pytest

import attnc
from attnc.resources import SPECS
from tests.support.built import command


def test_version(capsys):
    assert command(capsys, "--version")[:2] == (0, f"attnc {attnc.__version__}\n")


def test_exit_statuses_and_streams(capsys):
    status, out, err = command(
        capsys, "explain", SPECS / "smollm2.kv", "--form=maskless", "--ort=1.27"
    )
    assert (status, out) == (1, "") and err.startswith("error: ") and "Traceback" not in err
    assert command(capsys, "explain")[0] == 2
    assert command(capsys, "explain", "smollm2.kv", "--feature", "fast=maybe")[0] == 2
    for flag in ("--form=foo", "--quant=int3", "--capacity=lots"):
        assert command(capsys, "explain", "smollm2.kv", flag)[0] == 2
    assert command(capsys, "explain", "smollm2.kv", "--dtype=FP16", "--capacity=4k")[0] == 0


def test_a_file_in_this_folder_wins_over_a_ready_spec(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copy(SPECS / "smollm2.kv", "gemma4.kv")
    status, out, err = command(capsys, "explain", "gemma4.kv")
    assert (status, err) == (0, "") and "9 heads" in out


def test_a_path_is_never_taken_for_a_ready_spec(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert command(capsys, "explain", "./gemma4.kv")[0] == 1
    assert command(capsys, "check", "gemma4.kv")[0] == 1


def test_a_misspelt_ready_spec(tmp_path, monkeypatch, capsys, snapshot):
    monkeypatch.chdir(tmp_path)
    snapshot(command(capsys, "explain", "smolm2.kv")[2])


def test_a_misspelt_keyword_argument():
    with pytest.raises(TypeError, match="'capcity'"):
        attnc.explain(SPECS / "smollm2.kv", capcity=8)


@pytest.mark.parametrize(("no_color", "coloured"), [("", True), ("1", False)])
def test_colour_on_a_terminal(no_color, coloured):
    ours, theirs = pty.openpty()
    arguments = [sys.executable, "-m", "attnc", "explain", "missing.kv"]
    subprocess.run(arguments, stderr=theirs, env=os.environ | {"NO_COLOR": no_color})
    assert (b"\x1b[" in os.read(ours, 4096)) == coloured


def test_shell_completion():
    variables = {"_ATTNC_COMPLETE": "complete_bash", "COMP_WORDS": "attnc expl", "COMP_CWORD": "1"}
    arguments = [sys.executable, "-m", "attnc"]
    done = subprocess.run(arguments, env=os.environ | variables, capture_output=True, text=True)
    assert done.stdout.split() == ["explain"]


def test_what_is_not_a_spec(tmp_path, monkeypatch, capsys, snapshot):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    (tmp_path / "slashes.kv").write_text("// a comment\nkv 1\n")
    snapshot("".join(command(capsys, "explain", n)[2] for n in (".", "config.json", "slashes.kv")))
