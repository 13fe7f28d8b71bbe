"""A user's script, written against this release's docs. It runs in a copy of its folder."""

import json
from pathlib import Path

import numpy as np

import attnc


def main() -> None:
    spec = attnc.init("checkpoints/windowed", "mine.kv", on_warning=print)
    assert isinstance(spec, Path) and not attnc.fmt(spec, check=True)

    options: attnc.Options = {"capacity": "64", "ort": "1.32"}
    explanation = attnc.explain(spec, **options)
    assert explanation.data["capacity"] == 64 and explanation.data["groups"][0]["slots"] == 8
    try:
        attnc.explain(spec, form="maskless")
    except attnc.AttncError as refusal:
        (diagnostic,) = refusal.diagnostics
        assert isinstance(diagnostic, attnc.Diagnostic) and diagnostic.level == "error"
    else:
        raise AssertionError("a window has no maskless form")

    assert attnc.lock(spec) == Path("mine.kv.lock") and attnc.check(spec, locked=True).ok
    bumped = attnc.bump(spec, ort="1.30", write=True)
    assert attnc.Change("cpu", ("ort",), "1.32", "1.30") in bumped.changes
    assert bumped.written == (spec, Path("mine.kv.lock"))

    compiled = attnc.compile(spec, "mine", **options)
    assert "model.onnx" in compiled.written and compiled.explanation.data == explanation.data
    assert attnc.compile(spec, "mine", **options).written == ()
    assert list(attnc.compile_all(spec, "bare", no_weights=True)) == ["cpu"]

    driver = attnc.Driver(compiled.folder, batch=2, max_length=32, threads=1)
    driver.step([[20, 21, 22], [23]])
    first = driver.step([[24], [25]])
    assert first.shape == (2, 384) and list(driver.lengths) == [4, 2]
    driver.rewind([3, 1])
    np.testing.assert_allclose(driver.step([[24], [25]]), first, atol=1e-5)
    driver.reset(batch=1)

    assert "".join(attnc.run(compiled.folder, "Hello", max_tokens=4))
    verification = attnc.verify(compiled.folder, spec=spec, reference="numpy", **options)
    assert verification.passed and verification.outcomes
    assert attnc.profile(compiled.folder, length=8, tokens=2, threads=1).operators
    assert attnc.skip_list(provider="cuda", ort="1.28")
    assert verification.as_data()["passed"]

    described = json.loads(Path("mine/attnc.json").read_text())
    assert {"format", "requires", "tokens", "weights", "limits", "files", "plan"} <= set(described)
    for state in described["contract"]["states"]:
        assert driver.caches[state["name"]].shape()[1] == state["shape"][0]

    chat = attnc.Chat(compiled.folder)
    assert "".join(chat.send("Hello", max_tokens=4))
    assert attnc.explain(spec, step=16, provider="cuda", **options).data["memory"]["peak"] > 0
    scales = attnc.calibrate(spec, tokens=256, **options)
    assert attnc.compile(spec, "small", cache_dtype="int8", scales=scales, **options).written
