"""Windows and old Pythons, imitated. The model folder's part is in output/test_folder.py."""

import ast
import io
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import attnc
from attnc import cli

ROOT = Path(__file__).parents[1]
TREES = {p: ast.parse(p.read_text("utf-8")) for p in Path(attnc.__file__).parent.rglob("*.py")}
UNIX_ONLY = {"fcntl", "grp", "pty", "pwd", "readline", "resource", "syslog", "termios", "tty"}
# Answers the version check, makes a "virtual environment" of itself, and logs what pip is asked.
PYTHON = """#!/bin/sh
case "$1 $2" in
  -c*) exit {status} ;;
  "-m venv") rm -rf .venv; mkdir -p .venv/{programs}; cp "$0" .venv/{programs}/python ;;
  "-m pip") echo "$0" >> installs ;;
esac
"""


def test_no_module_needs_unix_to_be_imported():
    for path, tree in TREES.items():
        names = {a.name for node in tree.body if isinstance(node, ast.Import) for a in node.names}
        names |= {node.module for node in tree.body if isinstance(node, ast.ImportFrom)}
        assert not names & UNIX_ONLY, path


def test_no_file_is_read_or_written_in_the_local_code_page(handmade):
    script = (
        "import attnc; attnc.lock('model.kv'); attnc.fmt('model.kv'); attnc.compile('model.kv')"
    )
    flags = ["-X", "warn_default_encoding", "-W", "always::EncodingWarning"]
    command = [sys.executable, *flags, "-c", script]
    log = subprocess.run(command, cwd=handmade.root, capture_output=True, text=True, check=True)
    assert str(Path(attnc.__file__).parent) not in log.stderr


def test_on_windows_piped_output_is_utf8(handmade, monkeypatch):
    spec = handmade.spec.rename(handmade.root / "模型.kv")
    attnc.check(spec)  # so that nothing is imported under the wrong platform's name
    pipe = io.TextIOWrapper(io.BytesIO(), "cp1252")
    monkeypatch.delenv("PYTHONIOENCODING", raising=False)
    with monkeypatch.context() as windows, pytest.raises(SystemExit):
        windows.setattr(sys, "stdout", pipe)
        windows.setattr(cli, "sys", type("sys", (), vars(sys) | {"platform": "win32"}))
        cli.main(["check", str(spec)])
    pipe.flush()
    assert "模型.kv: ok" in pipe.buffer.getvalue().decode()


@pytest.fixture
def setup(tmp_path):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")

    def fake(name, *, old=False, programs="bin"):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(PYTHON.format(status=int(old), programs=programs))
        path.chmod(0o755)
        return path

    def run(python):
        environment = os.environ | {"PYTHON": str(python)}
        command = ["sh", tmp_path / "scripts/setup"]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    return fake, run


@pytest.mark.parametrize("programs", ["bin", "Scripts"])
def test_setup_replaces_an_old_environment_and_keeps_a_good_one(setup, tmp_path, programs):
    fake, run = setup
    fake(f".venv/{programs}/python", old=True)
    assert "made anew" in run(fake("my python", programs=programs)).stderr
    assert run(fake("older", old=True)).stderr == ""
    assert (tmp_path / "installs").read_text().split() == [f".venv/{programs}/python"] * 2


def test_setup_refuses_an_old_python_and_removes_nothing(setup):
    fake, run = setup
    kept = fake(".venv/bin/python", old=True)
    refused = run(fake("older", old=True))
    assert refused.returncode == 1 and "3.11" in refused.stderr and kept.exists()
