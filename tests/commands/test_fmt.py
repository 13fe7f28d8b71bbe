import os

import pytest

import attnc
from attnc.cli import main
from attnc.resources import SPECS, STDLIB
from tests.support.kv import refusal, write
from tests.support.tiny import NAMES, tiny

UNTIDY, TIDY = "kv 1\nlet x=1", "kv 1\nlet x = 1\n"


def run(*arguments):
    with pytest.raises(SystemExit) as stopped:
        main(["fmt", *map(str, arguments)])
    return stopped.value.code


def test_the_shipped_files_are_formatted():
    assert attnc.fmt(SPECS, STDLIB, check=True) == []


@pytest.mark.parametrize("name", NAMES)
def test_init_writes_formatted_specs(name):
    assert attnc.fmt(tiny(name).spec, check=True) == []


def test_check_reports_and_fmt_mends(tmp_path, capsys):
    path = write(tmp_path, UNTIDY)
    assert (run("--check", path), path.read_text()) == (1, UNTIDY)
    assert (run(path), path.read_text()) == (0, TIDY)
    assert run("--check", path) == 0
    assert capsys.readouterr().out == f"would format {path}\nformatted {path}\n"


def test_a_folder_is_searched_but_not_its_hidden_ones(tmp_path):
    found = write(tmp_path, UNTIDY, "deep/er/one.kv")
    write(tmp_path, UNTIDY, ".venv/two.kv")
    write(tmp_path, TIDY, "three.kv")
    assert attnc.fmt(tmp_path, found) == [found]


def test_a_windows_checkout_passes_and_keeps_its_line_ends(tmp_path):
    tidy = write(tmp_path, "\ufeff" + TIDY.replace("\n", "\r\n"), "tidy.kv")
    untidy = write(tmp_path, UNTIDY.replace("\n", "\r\n"), "untidy.kv")
    assert attnc.fmt(tidy, untidy) == [untidy]
    assert untidy.read_bytes() == TIDY.replace("\n", "\r\n").encode()


def test_a_link_and_permissions_survive(tmp_path):
    real = write(tmp_path, UNTIDY, "real.kv")
    real.chmod(0o640)
    (link := tmp_path / "link.kv").symlink_to(real)
    attnc.fmt(link)
    assert (link.is_symlink(), real.read_text(), real.stat().st_mode & 0o777) == (True, TIDY, 0o640)


def test_a_full_disk_leaves_the_file_whole(tmp_path, monkeypatch, snapshot):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    path = write(tmp_path, UNTIDY)
    monkeypatch.setattr(os, "fsync", full)
    snapshot(refusal(attnc.fmt, path))
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], UNTIDY)


def test_nothing_is_written_if_any_file_has_a_mistake(tmp_path, snapshot):
    good, bad = write(tmp_path, UNTIDY, "good.kv"), write(tmp_path, "kv 1\nlet x =", "bad.kv")
    (tmp_path / "empty").mkdir()
    told = refusal(attnc.fmt, good, bad, tmp_path / "absent.kv")
    snapshot(f"{told}\n\n{refusal(attnc.fmt, good, tmp_path / 'empty')}")
    assert good.read_text() == UNTIDY


def test_a_bare_name_never_means_a_ready_spec(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert run("smollm2.kv") == 1
    assert "does not exist" in capsys.readouterr().err
