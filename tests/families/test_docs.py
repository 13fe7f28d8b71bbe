"""The pages on models say what is true."""

import re
import shlex
from pathlib import Path

import pytest

from attnc.cli import main
from attnc.frontend.families.reader import stdlib_families

DOCS = Path(__file__).resolve().parents[2] / "docs"


def run_console(block, capsys):
    """Each command must exit as its comment says, and print the lines under it."""
    for command, shown in re.findall(r"^\$ attnc (.*)\n((?:[^$].*\n)*)", block, re.MULTILINE):
        with pytest.raises(SystemExit) as exit:
            main(shlex.split(command, comments=True))
        printed = capsys.readouterr()
        assert exit.value.code == command.endswith("# exits 1"), (command, printed)
        assert all(line in printed.out for line in shown.splitlines()), (command, printed)


def apply_diff(block):
    header, old, new = block.splitlines()
    file = Path(header.removeprefix("--- "))
    assert old[1:] in file.read_text()
    file.write_text(file.read_text().replace(old[1:], new[1:]))


def test_adding_a_model_runs_as_written(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    page = (DOCS / "adding-a-model.md").read_text(encoding="utf-8")
    for kind, block in re.findall(r"^```(\w+)\n(.*?)^```$", page, re.MULTILINE | re.DOTALL):
        if kind == "python":
            exec(block, {})
        elif kind == "console":
            run_console(block, capsys)
        elif kind == "diff":
            apply_diff(block)
        else:  # a file, named in its first comment
            with Path(block.split()[1]).open("a") as file:
                file.write(block)
    assert (tmp_path / "tiny-onnx" / "model.onnx").is_file()
    assert "left out" not in (tmp_path / "generated.kv").read_text()
    assert "exaone4" not in stdlib_families()
