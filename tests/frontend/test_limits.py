"""Input beyond each stated limit is refused with a message, and input near it is accepted."""

import sys

import pytest

from attnc import limits
from attnc.frontend.load import load
from attnc.resources import SPECS
from tests.support.kv import completed, loaded, refusal, refusals, write


def use(expression):
    return f"cache {{ capacity = {expression} }}"


def masked(expression):
    return f"attention a {{ heads = 4, head_dim = 8, mask = {expression} }}"


def lines(pattern, count):
    return "".join(pattern.format(i=i, next=i + 1) + "\n" for i in range(count))


_DOUBLED = "fold(range(60), [], fn(xs, i) = [xs, xs])"

CASES = {
    "text": [
        "#" * limits.SPEC_BYTES,
        use("(" * 5000 + "1" + ")" * 5000),
        use("1" + " + 1" * 5000),
        use("-" * 5000 + "1"),
        use("9" * 5000),
        use(f'"{"x" * 5000}"'),
        lines("target t{i} {{ ort = 1.32 }}", 129),
    ],
    "depth": [
        lines("let v{i} = v{next} + 1", 2000) + "let v2000 = 1\n" + use("v0"),
        lines("fn f{i}(a, b) = fold([1], 0, f{next})", 500) + "let f500 = max\n" + use("f0(1, 1)"),
        "fn again(f) = f(f)\n" + use("again(again)"),
        masked("fold(range(200), k <= q, fn(m, i) = not m)"),
        "let image = image_encoder(3, 32, fn(p, x, y) = p, record(deep = "
        "fold(range(200), [], fn(xs, i) = [xs])))\n" + use("image"),
    ],
    "size": [
        use("range(10 ** 9)"),
        use("fold(range(60), [1], fn(xs, i) = xs + xs)"),
        use('fold(range(60), "x", fn(s, i) = s + s)'),
        use("9 ** 9 ** 9 ** 9"),
        use("fold(range(60), 3, fn(n, i) = n * n)"),
        masked("fold(range(60), k <= q, fn(m, i) = m and m)"),
        "model { decoder = forward, layers = repeat(a, 1025) }",
        "fn block(x, layer) = fold(range(40_000), x, fn(x, i) = x + x)",
    ],
    "work": [
        use("[range(60_000) for i in range(60_000)]"),
        use(f"{_DOUBLED} == {_DOUBLED}"),
    ],
}


@pytest.mark.parametrize("topic", CASES)
def test_beyond_a_limit(topic, tmp_path, snapshot):
    snapshot(refusals(tmp_path, CASES[topic]))


def test_doubling_calls_run_out_of_steps(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "STEPS", 20_000)
    text = lines("fn f{i}() = f{next}() + f{next}()", 40) + "fn f40() = 1\n" + use("f0()")
    assert refusal(loaded, tmp_path, text).count("more than 20,000 steps") == 1


def test_a_deep_caller_gets_a_refusal(tmp_path):
    text = lines("let v{i} = v{next} + 1", 50) + "let v50 = 1\n" + use("v0")
    assert loaded(tmp_path, text).cache.capacity == 51

    def nested(depth):
        return nested(depth - 1) if depth else refusal(loaded, tmp_path, text)

    assert nested(sys.getrecursionlimit() - 200).endswith("is nested too deeply")


def test_only_the_first_mistakes_are_shown(tmp_path):
    told = refusal(loaded, tmp_path, lines("let v{i} = w{i}", 3000))
    assert told.count("error:") == limits.MISTAKES
    assert told.endswith("note: there are more mistakes")


def test_too_many_files(tmp_path, snapshot):
    for i in range(limits.FILES):
        write(tmp_path, f"kv 1\nimport m{i + 1}", f"m{i}.kv")
    write(tmp_path, "kv 1", f"m{limits.FILES}.kv")
    for name in ("one", "two"):
        write(tmp_path, "kv 1\n" + "#" * (limits.SPEC_BYTES // 2), f"{name}.kv")
    snapshot(refusals(tmp_path, ["import m0", "import one\nimport two"]))


def test_the_most_layers_fit_the_other_limits(tmp_path):
    text = (SPECS / "gemma4.kv").read_text(encoding="utf-8")
    longest = text.replace("[global], 48)", f"[global], {limits.LAYERS})")
    assert len(load(write(tmp_path, longest), {}).model.layers) == limits.LAYERS


def test_a_file_of_the_largest_size_is_read(tmp_path):
    text = completed().ljust(limits.SPEC_BYTES, "#")
    assert load(write(tmp_path, text), {}).model.vocab == 50
