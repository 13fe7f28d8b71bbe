"""The results as Markdown tables. Figures are shares of the peer's. A missed target is bold."""

import numpy as np

from tests.bench.cpu.suite import MODELS, PEER

# The logits of two int4 roundings of random weights correlate 0.85 or so.
_LEAST_CORRELATION = 0.6
_LOAD_TARGET, _MEMORY_TARGET = 1.3, 1.0


def ratio(seconds, label):
    """The median over the rounds, in each of which all builds ran."""
    return float(np.median(np.divide(seconds[label], seconds[PEER])))


def mean_kl(found):
    return (found["prompt"]["kl"] + found["decode"]["kl"]) / 2


def tables(results):
    machine = "{processor}, {threads} threads, ORT {onnxruntime}, genai {onnxruntime-genai}"
    yield machine.format_map(results["machine"])
    models = results["models"]
    for headings, rows, key in (
        (("Model", "Build", "Tokens", "Decode", "Prefill"), _speed, "speed"),
        (
            ("Model", "Build", "KL in a prompt", "KL in decoding", "Top-1", "Size"),
            _accuracy,
            "accuracy",
        ),
        (("Model", "Build", "Load", "Peak memory"), _process, "load"),
        (("Model", "Step", "Build", "Time"), _steps, "steps"),
    ):
        found = [
            r for name in models if key in models[name] for r in rows(MODELS[name], models[name])
        ]
        yield from [_table(headings, found)] if found else []
    if commands := results.get("commands"):
        rows = [(name, f"{np.median(seconds):.2f}") for name, seconds in commands.items()]
        yield _table(("SmolLM2-135M, int4", "Seconds"), rows)


def _table(headings, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *rows))


def _marked(figure, target=None):
    shown = f"{figure:.2f}"
    return f"**{shown}**" if target and float(shown) > target else shown


def _speed(model, found):
    races = found["speed"]
    for label in races[0]["correlation"]:
        cells = [model.title, label, " / ".join(str(race["length"]) for race in races)]
        for phase, unit, scale in (("decode", "ms", 1e3), ("prefill", "s", 1)):
            if label == PEER:
                times = (f"{scale * np.median(race[phase][PEER]):.3g}" for race in races)
                cells.append(f"{' / '.join(times)} {unit}")
                continue
            wanted = getattr(model.builds.get(label), phase, ())
            targets = dict(zip(model.lengths, wanted, strict=False))
            shares = (_marked(ratio(r[phase], label), targets.get(r["length"])) for r in races)
            cells.append(" / ".join(shares))
        if not all(race["correlation"][label] >= _LEAST_CORRELATION for race in races):
            cells.append("WRONG: its logits do not follow the peer's")
        yield cells


def _accuracy(model, found):
    peer = found["accuracy"][PEER]
    for label, own in found["accuracy"].items():
        build, cells = model.builds.get(label), [model.title, label]
        for phase in ("prompt", "decode"):
            share = _marked(own[phase]["kl"] / peer[phase]["kl"], build and build.kl)
            cells.append(f"{own[phase]['kl']:.3f} ({share})")
        size = _marked(own["bytes"] / peer["bytes"], build and build.size)
        yield [*cells, f"{own['prompt']['top1']:.1%}", f"{own['bytes'] / 1e6:.0f} MB ({size})"]


def _process(model, found):
    for label, seconds in found["load"].items():
        load = f"{np.median(seconds):.2f} s ({_marked(ratio(found['load'], label), _LOAD_TARGET)})"
        peak = found["peak_mib"][label]
        share = _marked(peak / found["peak_mib"][PEER], _MEMORY_TARGET)
        yield model.title, label, load, f"{peak:.0f} MiB ({share})"


def _steps(model, found):
    for step, seconds in found["steps"].items():
        for label, laps in seconds.items():
            taken = f"{1e3 * np.median(laps):.0f} ms ({_marked(ratio(seconds, label))})"
            yield model.title, step, label, taken
