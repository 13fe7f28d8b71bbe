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
from attnc import manifest
from attnc.cli import app
from attnc.commands.plan import plan
from attnc.ir.canonical import mathematics
from tests.compatibility import fixtures
from tests.support.built import change_json
from tests.support.handmade import contents
from tests.support.kv import refusal

LAST = fixtures.HERE / [*fixtures.MODELS][-1]
CHANGELOG = (fixtures.HERE.parents[1] / "CHANGELOG.md").read_text(encoding="utf-8")
each_release = pytest.mark.parametrize("release", fixtures.MODELS)
each_model = pytest.mark.parametrize(
    ("release", "name"), [(r, name) for r, models in fixtures.MODELS.items() for name in models]
)
each_lock = pytest.mark.parametrize(
    ("release", "spec"),
    [
        (release, path.relative_to(fixtures.HERE / release).as_posix().removesuffix(".lock"))
        for release in fixtures.MODELS
        for path in sorted((fixtures.HERE / release).rglob("*.kv.lock"))
    ],
)


@pytest.fixture
def release():
    return LAST.name


@pytest.fixture(autouse=True)
def unpacked(release, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(fixtures.unpack(release, tmp_path))


def has_upgrade_step(name):
    return re.search(rf"`[^`\n]*(?<![\w-]){name}\b", CHANGELOG)


def interface(folder):
    """The name, type and rank of each input and output of each graph."""
    graphs = {p.name: onnx.load(p, load_external_data=False).graph for p in folder.glob("*.onnx")}
    return {
        (file, value.name, value.type.tensor_type.elem_type, len(value.type.tensor_type.shape.dim))
        for file, graph in graphs.items()
        for value in (*graph.input, *graph.output)
    }


def verified(release, name):
    """Format 1 kept no copy of its spec. One folder lacks its tokenizer's end, and is told so."""
    spec = fixtures.MODELS[release][name][0] if release == "0.1.0" else None
    outcomes = attnc.verify(f"models/{name}", spec=spec, reference="numpy").outcomes
    known = ["stop tokens"] if (release, name) == ("0.2.0", "family") else []
    return [outcome.scenario for outcome in outcomes if not outcome.passed] == known


@each_model
def test_a_folder_opens_runs_and_verifies(release, name):
    folder = Path("models", name)
    before = contents(folder)
    np.testing.assert_allclose(fixtures.conversation(folder), np.load(f"{folder}.npy"), atol=1e-3)
    assert fixtures.reply(folder) == json.loads(Path("answers.json").read_text())["replies"][name]
    assert verified(release, name) and contents(folder) == before


@each_model
def test_a_folder_is_recompiled_in_place(release, name):
    (spec, options), folder = fixtures.MODELS[release][name], Path("models", name)
    before = interface(folder)
    (folder / "notes.txt").write_text("mine")
    attnc.compile(spec, folder, capacity=fixtures.CAPACITY, **options)
    fresh = attnc.compile(spec, "fresh", capacity=fixtures.CAPACITY, **options).folder
    assert contents(folder) == contents(fresh) | {"notes.txt": b"mine"}
    assert before <= interface(folder)
    if "quant" in options or "cache_dtype" in options:  # a better quantiser may round otherwise
        assert verified(release, name)
    else:
        got = fixtures.conversation(folder)
        np.testing.assert_allclose(got, np.load(f"{folder}.npy"), atol=1e-3)


@each_model
def test_a_manifest_is_migrated_to_what_is_written_today(release, name):
    spec, options = fixtures.MODELS[release][name]
    attnc.compile(spec, "fresh", no_weights=True, capacity=fixtures.CAPACITY, **options)
    old, new = manifest.read(f"models/{name}"), manifest.read("fresh")
    assert old["format"] == new["format"]
    assert "aliases" not in old and "caches" not in old["contract"]
    for key in ("dtype", "quant", "capacity", "vocab", "windows", "block_tokens", "fixed_buffers"):
        assert old["contract"][key] == new["contract"][key]
    assert [s for s in old["contract"]["states"] if s not in new["contract"]["states"]] == []


@each_release
def test_a_damaged_manifest_is_refused(release):
    change_json(Path("models/ring/attnc.json"), lambda data: data["contract"].pop("caches"))
    assert "is not a manifest that attnc wrote" in refusal(manifest.read, "models/ring")


def test_a_folders_own_spec_compiles_to_the_same_model():
    folder = Path("models/family")
    again = attnc.compile(folder / "spec/family.kv", "again", weights="checkpoints/family").folder
    np.testing.assert_allclose(fixtures.conversation(again), np.load(f"{folder}.npy"), atol=1e-3)


def test_a_users_family_file_reads_a_config_as_it_did():
    spec = attnc.init("checkpoints/family", "again.kv", family="exaone4.kv")
    assert mathematics(plan(spec).model) == mathematics(plan("family.kv").model)


@each_lock
def test_a_lock_is_current_or_names_the_newer_attnc(release, spec):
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


@each_release
def test_the_digest_of_every_operation_is_the_released_one(release):
    targets = json.loads(Path("specs/builtins.kv.lock").read_text())["targets"]
    assert mathematics(plan("specs/builtins.kv").model) == targets["cpu"]["mathematics"]


def test_a_lock_still_notices_an_edit():
    spec = Path("specs/builtins.kv")
    spec.write_text(spec.read_text().replace("softcap = 20", "softcap = 21"))
    report = str(attnc.check(spec, locked=True))
    assert "the spec has changed" in report and "computes something else" in report


def test_a_users_script_runs():
    runpy.run_path("script.py")["main"]()


def test_every_name_and_argument_of_the_api_is_there_or_in_the_changelog():
    owner = attnc
    for line in (LAST / "api.txt").read_text().splitlines():
        member, name, arguments = re.fullmatch(r"(  \.)?(\w+)(?:\((.*)\))?", line).groups()
        if member:
            assert hasattr(owner, name) or name in owner.__annotations__, line
        else:
            owner = getattr(attnc, name)
        if arguments:
            now = inspect.signature(getattr(owner, name) if member else owner).parameters
            names = re.findall(r"(?:^|, )\**(\w+)", arguments)
            in_order = re.findall(r"(?:^|, )(\w+)", arguments.partition("*")[0])
            assert all(name in now or has_upgrade_step(name) for name in names), line
            assert list(now)[: len(in_order)] == in_order, line


def test_every_command_and_flag_is_there_or_in_the_changelog():
    commands = typer.main.get_command(app).commands
    for line in (LAST / "commands.txt").read_text().splitlines():
        name, *flags = re.split(r"[ |]", line)
        now = {flag for parameter in commands[name].params for flag in parameter.opts}
        gone = [flag for flag in flags if flag.startswith("-") and flag not in now]
        assert all(map(has_upgrade_step, gone)), name
