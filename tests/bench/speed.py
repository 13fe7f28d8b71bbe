"""The headline figures: attnc's time divided by the genai builder's, in stock genai.

    python -m tests.bench.speed --build    # makes or refreshes the folders; times nothing
    python -m tests.bench.speed            # on a quiet machine

Everything is kept in $ATTNC_BENCH, or else in ~/.cache/attnc-bench, and takes about 12 GB.
"""

import argparse
import json
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import attnc
from attnc.frontend.load import load
from attnc.runtime.genai_session import GenaiSession
from tests.bench import meters
from tests.bench.models import checkpoint
from tests.bench.peer import CACHE, builder_command, builder_export

CAPACITY = 8192
PEER = "builder"
BURST = 4  # timed decode steps in a row, after one that refills the processor's caches
SHORT, SHORT_PREFILLS = 512, 5  # a short prompt is cheap enough to repeat
COMPILE_TARGET, MEMORY_TARGET = 0.6, 300
# The logits of two int4 roundings of these random weights correlate 0.85 or so.
LEAST_CORRELATION = 0.6


@dataclass(frozen=True)
class Build:
    """Options for `attnc.compile`, and a target at each of the model's lengths."""

    options: dict
    decode: tuple = ()
    prefill: tuple = ()


@dataclass(frozen=True)
class Model:
    title: str
    builds: dict = field(repr=False)
    precision: str = "int4"
    lengths: tuple = (128, 2048, 6000)
    threads: tuple = (2,)


_INT4 = {"quant": "int4"}
_SMALL = {"quant": "int4_small", "cache_dtype": "int8"}
MODELS = {
    "qwen3": Model(
        "Qwen3-0.6B",
        {
            "int4": Build(_INT4, (1.00, 1.00, 1.00), (0.85, 0.90, 0.85)),
            "small": Build(_SMALL, (0.92, 0.70, 0.55), (0.85, 0.95, 0.95)),
            "standard": Build(_INT4 | {"contrib": False}, (1.20, 1.20, 1.40), (0.77, 1.00, 0.97)),
        },
    ),
    "gemma3": Model(
        "Gemma-3 1B",
        {
            "int4": Build(_INT4, (1.00, 1.00, 1.00), (0.80, 0.85, 0.72)),
            "small": Build(_SMALL, (0.95, 0.90, 0.85), (0.80, 0.85, 0.80)),
        },
    ),
    "thin-gemma4": Model(
        "Thin Gemma-4",
        {"contrib": Build({"contrib": True}, (1.00, 0.85, 0.55)), "standard": Build({})},
        precision="fp32",
        lengths=(128, 2048, 7900),
        threads=(1, 2),
    ),
}


def build(name, chosen):
    """Each folder by its build's name, the peer's first. Ours follow the compiler as it is now."""
    root, model = CACHE / name, MODELS[name]
    source = checkpoint(name, root)
    folders = {PEER: builder_export(source, root / PEER, model.precision)}
    for label in chosen:
        options = {"weights": source, "capacity": CAPACITY, **model.builds[label].options}
        if "cache_dtype" in options and not (source / "model.scales.json").exists():
            text = _tokens(load(source / "model.kv", {}).model.vocab, 128, seed=1)
            floats = options | {"cache_dtype": None}
            attnc.calibrate(source / "model.kv", text=[text], model=root / label, **floats)
        folders[label] = attnc.compile(source / "model.kv", root / label, **options).folder
    return folders


def race(name, folders, threads, lengths, rounds, prefills):
    """A result for each length and folder. All are in memory at once, and take turns."""
    model = load(CACHE / name / "checkpoint" / "model.kv", {}).model
    speed = meters.bandwidth(threads)
    weights = {label: meters.weight_bytes(folder) for label, folder in folders.items()}
    sessions = {
        label: GenaiSession(folder, threads=threads, max_length=CAPACITY)
        for label, folder in folders.items()
    }
    ids = _tokens(model.vocab, CAPACITY)
    _laps(sessions, ids, 16, rounds=1, prefills=1)  # faults the weights in
    for length in lengths:
        repeats = prefills * (SHORT_PREFILLS if length <= SHORT else 1)
        prefill, decode, logits = _laps(sessions, ids, length, rounds, repeats)
        for label in folders:
            options = {} if label == PEER else MODELS[name].builds[label].options
            cache = meters.cache_elements(model, length) * (1 if "cache_dtype" in options else 4)
            yield {
                **{"model": name, "build": label, "threads": threads, "length": length},
                "prefill": prefill[label],
                "decode": decode[label],
                "peer": {"prefill": prefill[PEER], "decode": decode[PEER]},
                "bytes": weights[label] + cache,
                "bandwidth": speed,
                "correlation": float(np.corrcoef(logits[label], logits[PEER])[0, 1]),
            }


def _laps(sessions, ids, length, rounds, prefills):
    """Seconds for each prefill, and for a step in each round; and the last step's logits."""
    prefill, decode = ({label: [] for label in sessions} for _ in range(2))
    logits, order = {}, list(sessions)

    def timed(label, tokens):
        start = time.perf_counter()
        logits[label] = sessions[label].step([tokens])[0]
        return time.perf_counter() - start

    for _ in range(prefills):
        order = order[1:] + order[:1]
        for label in order:
            sessions[label].reset()
            sessions[label].generator()  # allocating the caches is no part of a step
            _let_threads_sleep()
            prefill[label].append(timed(label, ids[:length]))
        for turn in range(-(-rounds // prefills)):
            order = order[1:] + order[:1]
            burst = ids[length + turn * (BURST + 1) :][: BURST + 1]
            for label in order:
                _let_threads_sleep()
                seconds = [timed(label, [token]) for token in burst]
                decode[label].append(float(np.median(seconds[1:])))
    return prefill, decode, logits


def _let_threads_sleep():
    """ORT's workers spin after a run, and would take a core from the next model."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.005)
        if time.process_time() - before < 0.001:
            return


def _tokens(vocab, count, seed=0):
    """Random ids, clear of the special ones at both ends of a vocabulary."""
    return np.random.default_rng(seed).integers(vocab // 8, vocab // 2, count).tolist()


def compile_costs(name):
    """Both exporters, from nothing. attnc's digest of the checkpoint is not remembered."""
    source = CACHE / name / "checkpoint"
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        flags = ["--weights", source, "--quant", "int4", "--capacity", str(CAPACITY)]
        command = [
            *meters.ATTNC,
            "compile",
            source / "model.kv",
            *flags,
            "-o",
            Path(scratch, "own"),
        ]
        ours = meters.measured(command, XDG_CACHE_HOME=scratch)
        peer = meters.measured(builder_command(source, Path(scratch, PEER), "int4"))
    return {"model": name, "compile": ours._asdict(), "peer": peer._asdict()}


RACE_HEADINGS = (
    *("Model", "Build", "Threads", "Tokens", "Decode ms", "Limit ms", "Ratio", "Target"),
    *("Prefill s", "Ratio", "Target"),
)
COMPILE_HEADINGS = ("int4 compile", "CPU s", "Builder's", "Ratio", "Peak MiB", "Builder's")


def race_row(result):
    model, label, length = MODELS[result["model"]], result["build"], result["length"]
    cells = [model.title, label, result["threads"], length]
    cells += [f"{1e3 * np.median(result['decode']):.1f}"]
    cells += [f"{1e3 * result['bytes'] / result['bandwidth']:.1f}", *_verdict(result, "decode")]
    cells += [f"{np.median(result['prefill']):.2f}", *_verdict(result, "prefill")]
    if not result["correlation"] >= LEAST_CORRELATION:
        cells.append(f"WRONG: its logits correlate {result['correlation']:.2f} with the peer's")
    return cells


def _verdict(result, phase):
    """The median of the rounds' ratios with its 95% interval, and the target. A miss is bold."""
    if result["build"] == PEER:
        return "", ""
    model, ratios = MODELS[result["model"]], np.divide(result[phase], result["peer"][phase])
    targets = getattr(model.builds[result["build"]], phase)
    target = dict(zip(model.lengths, targets, strict=False)).get(result["length"])
    shown = _marked(np.median(ratios), target)
    if len(ratios) > 1:
        resampled = np.random.default_rng(0).choice(ratios, (2000, len(ratios)))
        low, high = np.quantile(np.median(resampled, axis=1), [0.025, 0.975])
        shown += f" ({low:.2f} to {high:.2f})"
    return shown, f"{target:.2f}" if target else ""


def compile_row(result):
    ours, peer = result["compile"], result["peer"]
    return [
        MODELS[result["model"]].title,
        *(f"{cost['cpu_seconds']:.1f}" for cost in (ours, peer)),
        _marked(ours["cpu_seconds"] / peer["cpu_seconds"], COMPILE_TARGET),
        _marked(ours["peak_mib"], MEMORY_TARGET, digits=0),
        f"{peer['peak_mib']:.0f}",
    ]


def _marked(figure, target, digits=2):
    shown = f"{figure:.{digits}f}"
    return f"**{shown}**" if target and float(shown) > target else shown


def _report(headings, results, row):
    """Prints a Markdown table, and appends each result's raw times to a file, as they come."""
    for index, result in enumerate(results):
        with (CACHE / "results.jsonl").open("a") as file:
            print(json.dumps({"at": time.strftime("%F %T"), **result}), file=file)
        for cells in [headings, ["---"] * len(headings)] if index == 0 else []:
            print("|", " | ".join(cells), "|")
        print("|", " | ".join(map(str, row(result))), "|", flush=True)
    print()


def _arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    builds = sorted({label for model in MODELS.values() for label in model.builds})
    parser.add_argument("--build", action="store_true", help="only make the folders")
    parser.add_argument("--only", choices=["race", "compile"])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--builds", nargs="+", choices=builds, default=builds)
    parser.add_argument("--lengths", nargs="+", type=int, help="default: those of the targets")
    parser.add_argument("--threads", nargs="+", type=int, help="default: those of the targets")
    parser.add_argument("--rounds", type=int, default=25, help="of decoding, at each length")
    parser.add_argument("--prefills", type=int, default=1, help="at each long length")
    given = parser.parse_args()
    longest = max(n for name in given.models for n in given.lengths or MODELS[name].lengths)
    steps = -(-given.rounds // max(given.prefills, 1)) * (BURST + 1)
    if min(given.rounds, given.prefills) < 1 or longest + steps >= CAPACITY:
        most = (CAPACITY - 1 - longest) // (BURST + 1)
        parser.error(f"{longest} tokens leave room for 1 to {most} rounds after each prefill")
    return given


def main():
    given, folders = _arguments(), {}
    for name in given.models:
        if chosen := [label for label in MODELS[name].builds if label in given.builds]:
            folders[name] = build(name, [] if given.only == "compile" else chosen)
            print(f"{CACHE / name} is up to date", flush=True)
    if given.build:
        return
    if given.only != "compile":
        speeds = (f"{meters.bandwidth(n) / 1e9:.1f} GB/s on {n}" for n in (1, 2))
        print(f"\nMemory is read at {' and '.join(speeds)} threads.\n")
        results = (
            result
            for name, own in folders.items()
            for threads in given.threads or MODELS[name].threads
            for result in race(
                name,
                own,
                threads,
                given.lengths or MODELS[name].lengths,
                given.rounds,
                given.prefills,
            )
        )
        _report(RACE_HEADINGS, results, race_row)
    if given.only != "race":
        quantised = (name for name in folders if MODELS[name].precision == "int4")
        _report(COMPILE_HEADINGS, map(compile_costs, quantised), compile_row)


if __name__ == "__main__":
    main()
