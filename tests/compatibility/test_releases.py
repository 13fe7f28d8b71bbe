"""What was written by a release, or against it, keeps working. See record.py.

A later attnc may plan otherwise and write other graphs. So these tests compare what a user relies
on: logits, replies, graph inputs and outputs, names, and what a lock says of an unchanged spec.
"""

import inspect
import json
import re
import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest
import typer.main

import attnc
from attnc.cli import app
from attnc.commands.plan import plan
from attnc.ir.canonical import mathematics
from tests.compatibility import fixtures
from tests.support.handmade import contents

RELEASE = "0.1.0"
FILES = fixtures.HERE / RELEASE
LOCKED = sorted(path.relative_to(FILES).as_posix()[:-5] for path in FILES.rglob("*.kv.lock"))
ANSWERS = json.loads((FILES / "answers.json").read_text())
each_model = pytest.mark.parametrize("name", fixtures.MODELS)


@pytest.fixture(autouse=True)
def released(tmp_path, monkeypatch):
    monkeypatch.chdir(fixtures.unpack(RELEASE, tmp_path))


def interface(folder):
    """The name, type and rank of each input and output of each graph."""
    graphs = {p.name: onnx.load(p, load_external_data=False).graph for p in folder.glob("*.onnx")}
    return {
        (file, value.name, value.type.tensor_type.elem_type, len(value.type.tensor_type.shape.dim))
        for file, graph in graphs.items()
        for value in (*graph.input, *graph.output)
    }


def verified(name):
    spec, _ = fixtures.MODELS[name]
    return attnc.verify(f"models/{name}", spec=spec, reference="numpy").passed


@each_model
def test_a_folder_opens_runs_and_verifies(name):
    folder = Path("models", name)
    before = contents(folder)
    np.testing.assert_allclose(fixtures.conversation(folder), np.load(f"{folder}.npy"), atol=1e-3)
    assert fixtures.reply(folder) == ANSWERS["replies"][name]
    assert verified(name) and contents(folder) == before


@each_model
def test_a_folder_is_recompiled_in_place(name):
    (spec, options), folder = fixtures.MODELS[name], Path("models", name)
    before = interface(folder)
    (folder / "notes.txt").write_text("mine")
    attnc.compile(spec, folder, **options)
    fresh = attnc.compile(spec, "fresh", **options).folder
    assert contents(folder) == contents(fresh) | {"notes.txt": b"mine"}
    assert interface(folder) == before and verified(name)
    if "quant" not in options:  # a better quantiser may round otherwise
        got = fixtures.conversation(folder)
        np.testing.assert_allclose(got, np.load(f"{folder}.npy"), atol=1e-3)


@pytest.mark.parametrize("spec", LOCKED)
def test_a_lock_is_current_or_names_the_newer_attnc(spec):
    result = attnc.check(spec, locked=True)
    if not result.ok:
        assert "the spec is unchanged, and the cause is a newer attnc" in result.cause
        assert "computes something else" not in str(result)
        # Neither a digest nor a key that the lock cannot have known may be the only difference.
        stale = {change.target for change in result.changes}
        replanned = {
            change.target
            for change in result.changes
            if change.path != ("mathematics",)
            and (change.before is not None or change.path[0] in ("graphs", "attention"))
        }
        assert stale == replanned


def test_the_digest_of_every_operation_is_the_released_one():
    targets = json.loads(Path("specs/builtins.kv.lock").read_text())["targets"]
    assert mathematics(plan("specs/builtins.kv").model) == targets["cpu"]["mathematics"]


def test_a_lock_still_notices_an_edit():
    spec = Path("specs/builtins.kv")
    spec.write_text(spec.read_text().replace("softcap = 20", "softcap = 21"))
    report = str(attnc.check(spec, locked=True))
    assert "the spec has changed" in report and "computes something else" in report


def test_a_users_template_gives_the_same_model():
    warnings = []
    spec = attnc.init("house", "again.kv", template="template.jinja", on_warning=warnings.append)
    assert mathematics(plan(spec).model) == mathematics(plan("house.kv").model)
    assert len(warnings) == 1 and "house_style" in str(warnings[0])


def test_a_users_script_runs_and_finds_every_json_key():
    data = runpy.run_path("script.py")["main"]()
    assert set(ANSWERS["keys"]) - fixtures.key_paths(data) == set()


def test_every_name_and_argument_of_the_api_is_there():
    owner = attnc
    for line in (FILES / "api.txt").read_text().splitlines():
        member, name, arguments = re.fullmatch(r"(  \.)?(\w+)(?:\((.*)\))?", line).groups()
        if member:
            assert hasattr(owner, name) or name in owner.__annotations__, line
        else:
            owner = getattr(attnc, name)
        if arguments:
            now = inspect.signature(getattr(owner, name) if member else owner).parameters
            names = re.findall(r"(?:^|, )\**(\w+)", arguments)
            in_order = re.findall(r"(?:^|, )(\w+)", arguments.partition("*")[0])
            assert set(names) <= set(now) and list(now)[: len(in_order)] == in_order, line


def test_every_command_and_flag_is_there():
    commands = typer.main.get_command(app).commands
    for line in (FILES / "commands.txt").read_text().splitlines():
        name, *flags = re.split(r"[ |]", line)
        now = {flag for parameter in commands[name].params for flag in parameter.opts}
        assert {flag for flag in flags if flag.startswith("-")} <= now, name
