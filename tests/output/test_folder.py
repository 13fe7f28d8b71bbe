"""The folder holds a whole model, old or new, whatever happens to the compile."""

import contextlib
import errno
import itertools
import os
import shutil
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import attnc
from attnc.commands import compile as command
from attnc.commands.plan import plan
from attnc.output import standin
from tests.support.handmade import contents

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and signals")
NEW = {"quant": "int8", "io": "explicit"}  # every file differs, and the genai config goes


def visible(folder):
    return {name: data for name, data in contents(folder).items() if not name.startswith(".attnc")}


@pytest.fixture
def states(handmade):
    """The folder, with some of the user's files in it, before and after a compile with NEW."""
    (handmade.out / "notes").mkdir(parents=True)
    (handmade.out / "notes" / "today.txt").write_text("mine")
    (handmade.out / "link").symlink_to("notes/today.txt")
    attnc.compile(handmade.spec, handmade.out, **NEW)
    new = contents(handmade.out)
    attnc.compile(handmade.spec, handmade.out)
    assert new["link"] == b"mine" and "genai_config.json" not in new
    return contents(handmade.out), new


def litter(handmade):
    return [*handmade.root.rglob(".*attnc*")]


def no_exchange(*_):
    raise OSError(errno.EINVAL, "this file system cannot swap")


def signalled_at(step, number, planned, out):
    """Compile in a child that gets a signal before its `step`th change to the disk, if any."""
    if pid := os.fork():
        return os.waitpid(pid, 0)[1] != 0
    steps, status = itertools.count(), 1

    def counted(function):
        def call(*arguments, **keywords):
            if next(steps) == step:
                os.kill(os.getpid(), number)
            return function(*arguments, **keywords)

        return call

    try:
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        for name in ("link", "mkdir", "replace", "rmdir", "unlink"):
            setattr(os, name, counted(getattr(os, name)))
        standin.exchange = counted(standin.exchange)
        command.compile_plan(planned[0], out, False, options=planned[1])
        status = 0
    finally:
        os._exit(status)


@posix
@pytest.mark.parametrize(
    ("name", "swaps"), [("SIGINT", True), ("SIGKILL", True), ("SIGKILL", False)]
)
def test_a_signal_at_every_step(handmade, states, monkeypatch, name, swaps):
    if not swaps:
        monkeypatch.setattr(standin, "exchange", no_exchange)
    seen, plans = set(), [(plan(handmade.spec, **options), options) for options in ({}, NEW)]
    for step in itertools.count():
        stopped = signalled_at(step, getattr(signal, name), plans[1], handmade.out)
        found = visible(handmade.out)
        if found in states:
            seen.add(states.index(found))
        else:  # without a swap, a kill can leave a folder that does not load at all
            assert (name, swaps) == ("SIGKILL", False) and "model.onnx" not in found
        assert name == "SIGKILL" or not litter(handmade)
        command.compile_plan(plans[0][0], handmade.out, False, options={})
        assert contents(handmade.out) == states[0] and not litter(handmade)
        if not stopped:
            break
    assert seen == {0, 1} and step > 15


@pytest.mark.parametrize("swaps", [True, False])
def test_an_error_at_every_move(handmade, states, monkeypatch, swaps):
    def failing(source, target):
        if next(moves) == step:
            raise OSError(errno.EIO, "Input/output error")
        return replace(source, target)

    if not swaps:
        monkeypatch.setattr(standin, "exchange", no_exchange)
    replace, planned = os.replace, plan(handmade.spec, **NEW)
    monkeypatch.setattr(os, "replace", failing)
    for step in itertools.count():  # noqa: B007 (`failing` reads it)
        moves = itertools.count(-1)  # the first move is in attnc's cache
        try:
            command.compile_plan(planned, handmade.out, False, options=NEW)
            break
        except attnc.AttncError:
            assert contents(handmade.out) == states[0] and not litter(handmade)
    assert contents(handmade.out) == states[1] and step > 7


@pytest.mark.parametrize("movable", [True, False], ids=["mapped", "open"])
def test_recompiling_a_loaded_model_by_windows_rules(handmade, states, monkeypatch, movable):
    """A mapped file cannot be deleted or replaced, and an open one cannot be renamed either."""

    def guarded(function, *places):
        def call(*paths, **keywords):
            for path in (paths[place] for place in places):
                with contextlib.suppress(FileNotFoundError):
                    if os.lstat(path, dir_fd=keywords.get("dir_fd")).st_ino == loaded:
                        raise PermissionError(errno.EACCES, "Access is denied", str(path))
            return function(*paths, **keywords)

        return call

    loaded = (handmade.out / "model.onnx.data").stat().st_ino
    with monkeypatch.context() as windows:
        windows.setattr(standin, "MAY_SWAP", False)
        windows.setattr(os, "unlink", guarded(os.unlink, 0))
        windows.setattr(os, "replace", guarded(os.replace, *([1] if movable else [0, 1])))
        for options in ({"capacity": 32}, {}):  # these keep the data file
            assert attnc.compile(handmade.spec, handmade.out, **options).written
            assert not litter(handmade)
        if movable:
            for options, state in ((NEW, 1), ({}, 0), (NEW, 1)):
                attnc.compile(handmade.spec, handmade.out, **options)
                assert visible(handmade.out) == states[state]
        else:
            with pytest.raises(attnc.AttncError, match="has the model loaded"):
                attnc.compile(handmade.spec, handmade.out, **NEW)
            assert contents(handmade.out) == states[0]
    attnc.compile(handmade.spec, handmade.out, **NEW)
    assert contents(handmade.out) == states[1] and not litter(handmade)


def test_without_a_swap_as_on_windows(handmade, states, monkeypatch):
    monkeypatch.setattr(standin, "exchange", no_exchange)
    attnc.compile(handmade.spec, handmade.out, **NEW)
    assert contents(handmade.out) == states[1] and not litter(handmade)


def test_a_disk_that_fills(handmade, states, refused, monkeypatch):
    def fill(path, *_):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(command, "write_data", fill)
    with refused():
        attnc.compile(handmade.spec, handmade.out, **NEW)
    assert contents(handmade.out) == states[0] and not litter(handmade)


def test_a_disk_that_is_too_small(handmade, refused, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=10**6, free=2000))
    with refused():
        attnc.compile(handmade.spec, handmade.out / "deep" / "er")
    assert not handmade.out.exists()


@posix
def test_compiles_at_once(handmade, states):
    children = []
    for options in ({}, NEW, {}, NEW):
        if not (pid := os.fork()):
            status = 1
            try:
                for _ in range(8):
                    attnc.compile(handmade.spec, handmade.out, **options)
                status = 0
            finally:
                os._exit(status)
        children.append(pid)
    assert [os.waitpid(pid, 0)[1] for pid in children] == [0] * 4
    assert contents(handmade.out) in states and not litter(handmade)


def test_the_current_folder_stays_current(handmade, monkeypatch):
    monkeypatch.chdir(handmade.root)
    before = contents(handmade.root)
    attnc.compile("model.kv", ".")
    attnc.compile("model.kv", ".", **NEW)
    assert Path.cwd() == handmade.root and Path("model.onnx").is_file()
    assert before.items() < contents(".").items()
    assert not [*handmade.root.parent.glob(".*attnc*")]


def test_a_symlinked_folder_stays_a_link(handmade):
    (handmade.root / "real").mkdir()
    handmade.out.symlink_to("real")
    attnc.compile(handmade.spec, handmade.out)
    assert handmade.out.is_symlink() and (handmade.root / "real" / "model.onnx").is_file()


def test_the_checkpoints_own_folder_keeps_its_files(handmade):
    (handmade.folder / "merges.txt").write_text("a b")
    before = contents(handmade.folder)
    attnc.compile(handmade.spec, handmade.folder)
    attnc.compile(handmade.spec, handmade.folder, quant="int8")
    assert before.items() < contents(handmade.folder).items()


@pytest.mark.parametrize("name", ["model.onnx", "attnc.json"])
def test_someone_elses_file_is_not_overwritten(handmade, refused, name):
    handmade.out.mkdir()
    (handmade.out / name).write_text("{}")
    with refused():
        attnc.compile(handmade.spec, handmade.out)
    assert contents(handmade.out) == {name: b"{}"}


def test_a_manifest_cannot_claim_files_outside_its_folder(handmade, refused):
    manifest = attnc.compile(handmade.spec, handmade.out).folder / "attnc.json"
    manifest.write_text(manifest.read_text().replace('"files": [', '"files": ["../model.kv",'))
    with refused():
        attnc.compile(handmade.spec, handmade.out, **NEW)
    assert handmade.spec.exists()


def test_a_file_in_place_of_the_folder(handmade, refused):
    with refused():
        attnc.compile(handmade.spec, handmade.spec)


def test_a_file_saved_during_the_swap_is_not_lost(handmade, states, monkeypatch):
    exchange, swaps = standin.exchange, itertools.count()

    def exchange_and_save(*folders):
        exchange(*folders)
        if next(swaps) == 0:
            (handmade.out / "notes" / "late.txt").write_text("late")

    monkeypatch.setattr(standin, "exchange", exchange_and_save)
    attnc.compile(handmade.spec, handmade.out, **NEW)
    assert contents(handmade.out) == states[1] | {"notes/late.txt": b"late"}
    assert not litter(handmade)
