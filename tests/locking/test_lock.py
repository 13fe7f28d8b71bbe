import json
import subprocess
import sys
from pathlib import Path

import onnx_ir
import pytest
import yaml

import attnc
from attnc.locking import older
from attnc.locking.record import record
from tests.support.built import command
from tests.support.handmade import contents


@pytest.fixture
def spec(handmade):
    handmade.edit('"1.32" }', '"1.32" }\ntarget gpu { provider = cuda, ort = "1.27", dtype = f16 }')
    return handmade


def locked(spec):
    return json.loads(attnc.lock(spec.spec).read_text())


def edit_lock(spec, change):
    data = locked(spec)
    change(data)
    attnc.lock(spec.spec).write_text(json.dumps(data, indent=2))


def test_it_records_each_target_and_the_operators_that_compile_writes(spec):
    targets = locked(spec)["targets"]
    assert attnc.lock(spec.spec).name == "model.kv.lock" and list(targets) == ["cpu", "gpu"]
    folder = attnc.compile(spec.spec, spec.out, target="gpu", no_weights=True).folder
    graph = onnx_ir.load(folder / "model.onnx").graph
    written = [node.op_type for node in onnx_ir.traversal.RecursiveGraphIterator(graph)]
    recorded = targets["gpu"]["graphs"]["model.onnx"]
    assert recorded == {"nodes": len(written), "operators": {o: written.count(o) for o in written}}
    assert attnc.check(spec.spec, locked=True).ok


def test_it_depends_on_neither_layout_nor_place_nor_process(spec, tmp_path, attnc_process):
    first = attnc.lock(spec.spec).read_bytes()
    copy = tmp_path / "elsewhere" / "other.kv"
    copy.parent.mkdir()
    text = "# A comment.\n" + spec.spec.read_text().replace(", ", ",  ")
    copy.write_bytes(text.replace("\n", "\r\n").encode())
    attnc_process("lock", copy, PYTHONHASHSEED="7")
    assert copy.with_name("other.kv.lock").read_bytes() == first


def test_a_rewording_that_changes_nothing_leaves_it_current(spec):
    attnc.lock(spec.spec)
    spec.edit("mixed", "attended")
    spec.edit("head_dim = 16", "head_dim = 2 * 8")
    assert attnc.check(spec.spec, locked=True).ok


@pytest.mark.parametrize(
    "old, new",
    [
        ("offset = 1", "offset = 2"),
        ('"norm", offset', '"norm", eps = 1e-3, offset'),
        ("head_dim = 16", "head_dim = 16, scale = 0.5"),
        ('"gain"', '"other"'),
        ("x + linear(mixed", "x - linear(mixed"),
    ],
)
def test_a_change_of_mathematics_alone_makes_it_stale(spec, old, new):
    attnc.lock(spec.spec)
    spec.edit(old, new)
    result = attnc.check(spec.spec, locked=True)
    assert {(c.target, c.path) for c in result.changes} >= {("cpu", ("mathematics",))}


def test_a_mask_of_the_same_size_makes_it_stale(spec):
    spec.edit("k <= q", "k <= q and q - k != 5")
    attnc.lock(spec.spec)
    spec.edit("!= 5", "!= 6")
    assert {c.path for c in attnc.check(spec.spec, locked=True).changes} == {("mathematics",)}


def test_a_stale_lock_fails_with_the_difference(spec, capsys, snapshot):
    attnc.lock(spec.spec)
    spec.edit("positions = 64", "positions = 32")
    spec.edit("target gpu", "target cuda")
    before = contents(spec.root)
    status, out, err = command(capsys, "check", "--locked", spec.spec)
    assert status == 1 and contents(spec.root) == before
    snapshot(out + err)
    assert command(capsys, "check", spec.spec)[0] == 0


@pytest.mark.parametrize(
    "version, edited, cause",
    [
        ("0.0.9", False, "the spec is unchanged, and the cause is a newer attnc"),
        ("99.0", False, "the spec is unchanged, and the cause is an older attnc"),
        ("0.0.9", True, "the spec has changed, and this is a newer attnc"),
        (attnc.__version__, False, "the lock was edited"),
    ],
)
def test_the_cause_is_named(spec, version, edited, cause):
    def age(data):
        data["attnc"] = version
        data["targets"]["cpu"]["graphs"]["model.onnx"]["nodes"] += 1

    edit_lock(spec, age)
    if edited:
        spec.edit("offset = 1", "offset = 2")
    assert cause in str(attnc.check(spec.spec, locked=True))


def test_another_attnc_with_the_same_plan_is_current(spec):
    edit_lock(spec, lambda data: data.update(attnc="0.0.9"))
    assert attnc.check(spec.spec, locked=True).ok


def as_released(data):
    """0.1.0 recorded less."""
    data["attnc"] = "0.1.0"
    del data["canonical_form"]
    for target in data["targets"].values():
        del target["weights"], target["revision"]
        for part in (target, *target["attention"].values()):
            part["optimisations"] = sorted(older._FIRST_OPTIMISATIONS & {*part["optimisations"]})


@pytest.mark.parametrize("new", ['"other"', '"checkpoint", revision = "v2"'])
def test_another_checkpoint_makes_it_stale_unless_it_records_none(spec, new):
    attnc.lock(spec.spec)
    spec.edit('"checkpoint"', new)
    paths = {change.path for change in attnc.check(spec.spec, locked=True).changes}
    assert paths == {("revision",) if "revision" in new else ("weights",)}
    edit_lock(spec, as_released)
    spec.edit(new, '"checkpoint"')
    assert attnc.check(spec.spec, locked=True).ok


def test_what_a_later_attnc_adds_to_a_record_leaves_a_released_lock_current(spec, monkeypatch):
    def later(plan):
        made = record(plan) | {"novelty": True}
        made["abilities"]["novelty"] = True
        made["optimisations"].append("novelty")
        made["attention"]["all"]["novelty"] = {"prefill": 1}
        made["attention"]["all"]["optimisations"].append("novelty")
        made["graphs"]["model.onnx"]["operators"] |= operators
        return made

    operators = {}
    edit_lock(spec, as_released)
    monkeypatch.setattr("attnc.commands.lock.record", later)
    assert attnc.check(spec.spec, locked=True).ok
    operators["Novelty"] = 1
    result = attnc.check(spec.spec, locked=True)
    assert {c.path[-1] for c in result.changes} == {"Novelty"} and "a newer attnc" in result.cause


def test_an_unchanged_spec_never_computes_something_else(spec):
    def age(data):
        as_released(data)
        data["targets"]["cpu"]["mathematics"] = "0" * 16

    edit_lock(spec, age)
    report = str(attnc.check(spec.spec, locked=True))
    assert "the cause is a newer attnc" in report and "something else" not in report


def test_later_digests_are_refused(spec):
    edit_lock(spec, lambda data: data.update(canonical_form=2))
    with pytest.raises(attnc.AttncError, match="newer attnc"):
        attnc.check(spec.spec, locked=True)


@pytest.mark.parametrize("junk", [None, 3, "x\x1b", [], [{}], {"a": {"b": [1]}}, 10**400])
def test_a_lock_with_any_value_in_it_is_stale_and_no_crash(spec, junk):
    def spoil(data):
        data["targets"]["cpu"] = dict.fromkeys(data["targets"]["cpu"], junk)
        data["targets"]["gpu"] = junk

    edit_lock(spec, spoil)
    result = attnc.check(spec.spec, locked=True)
    assert not result.ok and "\x1b" not in str(result)


def test_one_target_can_be_checked_alone(spec):
    attnc.lock(spec.spec)
    spec.edit('"1.27"', '"1.28"')
    assert attnc.check(spec.spec, locked=True, target="cpu").ok
    assert not attnc.check(spec.spec, locked=True).ok


def test_check_plans_every_target_and_goes_on_to_the_next_spec(spec, capsys):
    good = spec.root / "good.kv"
    good.write_text(spec.spec.read_text())
    spec.edit('"1.27"', '"1.24"')
    status, out, err = command(capsys, "check", spec.spec, good)
    assert status == 1 and "no Attention kernel" in err and "good.kv: ok (cpu, gpu)" in out


def test_a_ready_spec_is_never_found_by_name(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for arguments in (["check"], ["lock"], ["bump", "--ort", "1.28"]):
        status, _, err = command(capsys, *arguments, "smollm2.kv")
        assert status == 1 and "there is no copy in this folder" in err


def test_a_missing_lock(spec, refused):
    with refused():
        attnc.check(spec.spec, locked=True)


def test_an_override_with_locked(spec, refused, capsys):
    assert command(capsys, "check", "--locked", "--ort", "1.28", spec.spec)[0] == 2
    with refused():
        attnc.check(spec.spec, locked=True, ort="1.28")


def test_a_merge_conflict_is_reported_and_lock_mends_it(spec, refused):
    path = attnc.lock(spec.spec)
    path.write_text(path.read_text().replace('  "spec"', '<<<<<<< ours\n  "spec"'))
    with refused():
        attnc.check(spec.spec, locked=True)
    attnc.lock(spec.spec)
    assert attnc.check(spec.spec, locked=True).ok


@pytest.mark.parametrize("kind", ["text", "binary", "link", "broken-link", "folder", "future"])
def test_a_file_that_is_not_its_own_is_left_alone(spec, kind, refused):
    path = spec.root / "model.kv.lock"
    if kind == "folder":
        path.mkdir()
    elif "link" in kind:
        path.symlink_to(spec.spec if kind == "link" else spec.root / "nothing")
    else:
        path.write_bytes({"text": b"{}", "binary": b"\xff\0", "future": b'{"attnc_lock": 2}'}[kind])
    before = contents(spec.root)
    with refused():
        attnc.lock(spec.spec)
    with pytest.raises(attnc.AttncError):
        attnc.bump(spec.spec, ort="1.30", write=True)
    assert contents(spec.root) == before


def test_the_hook_checks_the_specs_behind_a_module_or_a_lock(spec, capsys, monkeypatch):
    hooks = yaml.safe_load((Path(__file__).parents[2] / ".pre-commit-hooks.yaml").read_text())
    entry = hooks[0]["entry"].split()[1:]
    monkeypatch.chdir(spec.root)
    module = Path("shared/sizes.kv")
    module.parent.mkdir()
    module.write_text("kv 1\nlet shift = 1\n")
    spec.edit("kv 1", "kv 1\nimport shared.sizes")
    spec.edit("offset = 1", "offset = shift")
    attnc.lock(spec.spec)
    assert command(capsys, *entry, module, "model.kv.lock")[:2] == (0, "model.kv: ok (cpu, gpu)\n")
    module.write_text("kv 1\nlet shift = 2\n")
    status, out, _ = command(capsys, *entry, module)
    assert status == 1 and "the spec has changed" in out


def test_it_needs_no_weights_and_imports_nothing_heavy(spec):
    spec.file.unlink()
    script = f"""
import sys, attnc
attnc.bump({str(spec.spec)!r}, ort="1.30", write=True)
assert attnc.check({str(spec.spec)!r}, locked=True).ok
print(sorted({{"onnx", "onnx_ir", "onnxruntime", "huggingface_hub"}} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
