import json
import re
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from attnc import AttncError, Driver, manifest
from attnc.runtime import binding
from attnc.runtime.genai_session import GenaiSession
from tests.support.built import assert_last_logits, built, change_json, copy
from tests.support.kv import refusal, transcript
from tests.support.parity import assert_parity
from tests.support.tiny import tiny

COPY_WARNING = "in-place optimization not activated"
FIXED_BUFFERS = [
    ("llama", {"form": "external"}),
    ("llama", {"form": "maskless"}),
    ("gemma3", {}),
    ("gemma3", {"io": "explicit"}),
    ("gemma3", {"provider": "cuda"}),
]


def driver_for(name, options, **settings):
    return Driver(built(name, **options), provider="cpu", threads=1, **settings)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *FIXED_BUFFERS,
        ("llama", {"form": "maskless", "io": "explicit"}),
        ("gemma3", {"form": "internal", "logits": "all"}),
        ("gemma3", {"form": "gqa"}),
        ("gemma3", {"io": "explicit", "provider": "cuda", "logits": "all"}),
    ],
)
def test_every_scenario_matches_transformers(name, options):
    assert_parity(built(name, **options), tiny(name).logits, "driver")


@pytest.mark.parametrize(
    "options", [{}, {"io": "explicit"}, {"form": "internal"}, {"provider": "cuda"}]
)
def test_any_ragged_steps_and_rewinds_that_it_accepts_are_right(options):
    model, random = tiny("mistral"), np.random.default_rng(0)
    driver = driver_for("mistral", options | {"capacity": 256}, batch=2)
    rows, rewinds, refusals = [[], []], 0, 0
    for seed in range(24):
        kept = [max(len(row) - int(random.integers(7)), min(len(row), 1)) for row in rows]
        try:
            driver.rewind(kept)
            rewinds += kept != [len(row) for row in rows]
            rows = [row[:n] for row, n in zip(rows, kept, strict=True)]
        except AttncError:
            refusals += 1
        counts = random.choice([1, 1, 1, 2, 3, 9, 14], 2)
        step = [model.tokens(count, 2 * seed + i) for i, count in enumerate(counts)]
        rows = [row + new for row, new in zip(rows, step, strict=True)]
        for got, row in zip(driver.step(step), rows, strict=True):
            assert_last_logits(got, "mistral", row)
    assert driver.lengths == tuple(map(len, rows))
    assert rewinds
    assert bool(refusals) == (options.get("form") != "internal")


def test_a_ring_rewinds_as_far_as_its_spare_slots_allow_and_no_further():
    [cache, *_] = manifest.read(built("mistral"))["contract"]["states"]
    deepest = cache["shape"][1] - cache["reach"] + 1
    ids = tiny("mistral").tokens(50)
    driver = driver_for("mistral", {})
    driver.step([ids])
    with pytest.raises(AttncError, match="wrapped too far"):
        driver.rewind(50 - deepest - 1)
    driver.rewind(50 - deepest)
    with pytest.raises(AttncError, match="wrapped too far"):
        driver.rewind(50 - deepest - 1)
    assert_last_logits(driver.step([[20]])[0], "mistral", [*ids[: 50 - deepest], 20])
    driver.rewind(0)
    assert_last_logits(driver.step([[21, 22]])[0], "mistral", [21, 22])


def test_explicit_io_lets_a_new_sequence_take_over_one_row():
    ids = tiny("mistral").tokens(30)
    driver = driver_for("mistral", {"io": "explicit"}, batch=2)
    driver.step([ids, ids[::-1]])
    driver.rewind([30, 0])
    first, second = driver.step([[20], ids[:11]])
    assert_last_logits(first, "mistral", [*ids, 20])
    assert_last_logits(second, "mistral", ids[:11])


def test_needing_rewind_allows_any_depth():
    ids = tiny("mistral").tokens(50)
    driver = Driver(built("mistral", ("target cpu", "cache { needs = [rewind] }\ntarget cpu")))
    driver.step([ids])
    driver.rewind(11)
    assert_last_logits(driver.step([[20, 21]])[0], "mistral", [*ids[:11], 20, 21])


@pytest.mark.parametrize(("name", "options"), FIXED_BUFFERS)
def test_junk_in_unused_slots_changes_nothing(name, options):
    model = tiny(name)
    steps = [[model.tokens(n, n), model.tokens(m, m)] for n, m in [(5, 2), (1, 1), (3, 12), (1, 1)]]
    clean, dirty = (driver_for(name, options, batch=2) for _ in range(2))
    for value in dirty.caches.values():
        value.update_inplace(np.full(value.shape(), 1e4, np.float32))
    for step in steps:
        np.testing.assert_array_equal(dirty.step(step), clean.step(step))
    assert any((value.numpy() == 1e4).any() for value in dirty.caches.values())


def test_buffers_keep_their_addresses_over_100_steps():
    folder, ids = built("gemma3", capacity=128), tiny("gemma3").tokens(100)
    driver = Driver(folder, threads=1)
    addresses = {name: value.data_ptr() for name, value in driver.caches.items()}
    for token in ids:
        logits = driver.step([[token]])
        assert {name: value.data_ptr() for name, value in driver.caches.items()} == addresses
    assert_last_logits(logits[0], "gemma3", ids)
    assert all(value.numpy().any() for value in driver.caches.values())
    states = manifest.read(folder)["contract"]["states"]
    assert {s["name"] for s in states if s["update"] in ("scatter", "ring")} == set(addresses)


def warnings_of(folder, runtime, capfd):
    if runtime == "genai":
        session = GenaiSession(folder, provider="cpu", session_options={"log_severity_level": 2})
    else:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 2
        session = Driver(folder, provider="cpu", session_options=options)
    capfd.readouterr()
    for count in (5, 1, 1, 30, 1, 2):
        session.step([[20] * count])
    return capfd.readouterr().err


@pytest.mark.parametrize(("name", "options"), FIXED_BUFFERS)
def test_the_scatter_runs_in_place(name, options, capfd):
    for runtime in ("driver",) if "io" in options else ("driver", "genai"):
        assert COPY_WARNING not in warnings_of(built(name, **options), runtime, capfd)


@pytest.mark.parametrize("runtime", ["driver", "genai"])
def test_a_scatter_that_copies_would_be_noticed(runtime, tmp_path, capfd):
    folder = copy(built("llama", form="maskless"), tmp_path)
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    nodes = model.graph.node
    [at] = [i for i, node in enumerate(nodes) if "present.0.key" in node.output]
    nodes[at].output[0] = "scattered"
    nodes.insert(at + 1, onnx.helper.make_node("Max", ["scattered"] * 2, ["present.0.key"]))
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    assert COPY_WARNING in warnings_of(folder, runtime, capfd)


def test_scores_are_outputs():
    driver = Driver(built("mistral", ("  mask =", "  scores = softmax\n  mask =")))
    driver.step([tiny("mistral").tokens(12)])
    weights = driver.output("scores.1")[0]
    np.testing.assert_allclose(weights.sum(axis=-1), 1, atol=1e-5)
    assert np.flatnonzero(weights[0, -1]).tolist() == list(range(4, 12))


def test_session_options_reach_the_decoder(tmp_path):
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    driver = Driver(built("llama", form="maskless"), session_options=options)
    driver.step([[20, 21]])
    events = json.loads(Path(driver.session.end_profiling()).read_text())
    assert "TensorScatter" in {event.get("args", {}).get("op_name") for event in events}


def test_max_length_sizes_the_buffers():
    driver = driver_for("llama", {"form": "maskless"}, max_length=10)
    assert {value.shape()[2] for value in driver.caches.values()} == {10}
    ids = tiny("llama").tokens(10)
    assert_last_logits(driver.step([ids])[0], "llama", ids)


def test_bf16_buffers_are_bound_and_read(tmp_path):
    bf16 = onnx.TensorProto.BFLOAT16
    x, y = (onnx.helper.make_tensor_value_info(name, bf16, [2]) for name in "xy")
    graph = onnx.helper.make_graph([onnx.helper.make_node("Identity", ["x"], ["y"])], "g", [x], [y])
    opsets = [onnx.helper.make_opsetid("", 23)]
    onnx.save(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10), tmp_path / "m")
    words = binding.Buffer.holding(np.array([0x3FC0, 0xC020], np.uint16), "bf16", "cpu")
    [value] = binding.LoadedGraph(tmp_path / "m", "cpu", None, "").run({"x": words}, ["y"])
    assert binding.as_floats(value).tolist() == [1.5, -2.5]


def test_refusals_lose_nothing(snapshot):
    ids = tiny("mistral").tokens(60)
    driver = driver_for("mistral", {}, batch=2)
    told = [("output before a step", refusal(driver.output, "logits"))]
    driver.step([ids, ids[:3]])
    steps = [[20, 21], [[20]], [[20], []], [[20], [384]], [[-1], [20]], [[20.0], [20]]]
    steps += [[[20] * 5, [20]], [[20], [20] * 5]]
    told += [(f"step({step})", refusal(driver.step, step)) for step in steps]
    told += [(f"rewind({n})", refusal(driver.rewind, n)) for n in (-1, 4, [1], [2, 3], [60, 2])]
    told += [("rewind([0, 3])", refusal(driver.rewind, [0, 3]))]
    told += [
        ("media", refusal(driver.step, [[20], [20]], {"audio_embeds": np.zeros((1, 1, 4))})),
        ("output('logit')", refusal(driver.output, "logit")),
        ("reset(0)", refusal(driver.reset, 0)),
    ]
    snapshot(transcript(told))
    first, second = driver.step([[20], [21]])
    assert_last_logits(first, "mistral", [*ids, 20])
    assert_last_logits(second, "mistral", [*ids[:3], 21])


def test_the_graphs_own_refusal_names_its_node(tmp_path):
    folder = copy(built("llama", form="internal"), tmp_path)
    change_json(folder / "attnc.json", lambda data: data["contract"].update(capacity=100))
    driver, ids = Driver(folder), tiny("llama").tokens(60)
    driver.step([ids])
    with pytest.raises(AttncError, match=r"refused the step: .*beyond.the.capacity"):
        driver.step([ids[:10]])
    assert_last_logits(driver.step([[20]])[0], "llama", [*ids, 20])


def test_folders_that_cannot_run(tmp_path, snapshot, monkeypatch):
    folder = copy(built("llama", form="maskless"), tmp_path)
    told = [
        ("too long", refusal(Driver, folder, max_length="1k")),
        ("no weights", refusal(Driver, copy(built("llama", no_weights=True), tmp_path, "bare"))),
    ]
    (folder / "model.onnx").write_bytes(b"not a graph")
    unreadable = re.sub(r"note: .*", "note: ...", refusal(Driver, folder))
    told.append(("damaged", unreadable.replace(f"{onnxruntime.__version__} ", "")))
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    told.append(("no GPU", refusal(Driver, folder, provider="CUDA")))
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    told.append(("no runtime", refusal(Driver, folder)))
    snapshot(transcript(told))


def test_the_documented_example_runs(tmp_path, monkeypatch, capsys):
    page = (Path(__file__).parents[2] / "docs/applications.md").read_text(encoding="utf-8")
    [example] = re.findall(r"```python\n(import attnc\n\ndriver.*?)```", page, re.DOTALL)
    copy(built("llama", form="maskless"), tmp_path, "out/model")
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(example, names)
    for row, logits in zip(names["rows"], names["logits"], strict=True):
        assert len(row) > 8
        assert_last_logits(logits, "llama", row)
