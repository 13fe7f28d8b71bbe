"""Tiny models compiled once in a test session, and the command line run in this process."""

import functools
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest

import attnc
from attnc.cli import main
from tests.support.tiny import tiny


@functools.cache
def edited(name, *edits):
    """The tiny model's spec with each (old, new) text replaced, beside the original."""
    spec = tiny(name).spec
    text = spec.read_text()
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    path = spec.with_name(f"edit{len(list(spec.parent.glob('*.kv')))}.kv")
    path.write_text(text)
    return path


@functools.cache
def built(name, *edits, capacity=64, **options):
    """The model folder. Do not change its files: take a `copy`."""
    folder = Path(tempfile.mkdtemp(dir=tiny(name).folder.parent), "model")
    return attnc.compile(edited(name, *edits), folder, capacity=capacity, **options).folder


def copy(folder, tmp_path, name="model"):
    return Path(shutil.copytree(folder, tmp_path / name))


def change_json(path, change):
    data = json.loads(path.read_text())
    change(data)
    path.write_text(json.dumps(data))


def assert_last_logits(got, name, ids):
    np.testing.assert_allclose(got, tiny(name).logits(ids)[-1], atol=1e-3, rtol=0)


def command(capsys, *arguments):
    """The exit status, standard output and standard error of `attnc ARGUMENTS`."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as ended:
        main([str(argument) for argument in arguments])
    return ended.value.code, *capsys.readouterr()
