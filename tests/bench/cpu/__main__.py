"""The CPU's headline figures: attnc's builds against the genai builder's, in stock genai.

    python -m tests.bench.cpu --prepare     # the folders, their accuracy and their memory
    python -m tests.bench.cpu --json results.json --chart chart.svg     # on a quiet machine

The first times nothing, and redoes only what has changed. It keeps about 25 GB in $ATTNC_BENCH, or
else in ~/.cache/attnc-bench. Linux only.
"""

import argparse
import hashlib
import json
import re
import sys
from functools import partial
from importlib.metadata import version
from pathlib import Path

from attnc.checkpoints.fingerprint import file_digest
from tests.bench.cpu import accuracy, processes, report, timing
from tests.bench.cpu.suite import CAPACITY, MODELS, PEER, folder_of, random_ids, source
from tests.bench.peer import CACHE

_USUAL = [name for name, model in MODELS.items() if model.precision == "int4"]
_PARTS = ("speed", "accuracy", "steps", "load", "commands")
_RUNTIMES = ("onnxruntime", "onnxruntime-genai")
# Other steps, loading and memory are measured on this build.
_MAIN, _MAIN_BUILD = "qwen3", "int4"


def _remembered(folder, what, measure):
    """A figure that depends on the folder and the runtime, and not on the machine's load."""
    files = [*sorted(folder.glob("model.onnx*")), folder / "genai_config.json"]
    key = json.dumps([what, *map(version, _RUNTIMES), *map(file_digest, files)])
    file = CACHE / "figures" / hashlib.sha256(key.encode()).hexdigest()
    if not file.exists():
        file.parent.mkdir(exist_ok=True)
        file.write_text(json.dumps(measure(folder)))
    return json.loads(file.read_text())


def _accuracy(name, label, threads):
    pages, logits = accuracy.reference(source(name)[1], CACHE / name / "reference")
    folder = folder_of(name, label, all_logits=True)
    measure = partial(accuracy.divergence, pages=pages, expected=logits, threads=threads)
    size = sum(file.stat().st_size for file in folder.glob("model.onnx*"))
    return _remembered(folder, [accuracy.PAGES, accuracy.PROMPT], measure) | {"bytes": size}


def _measure(name, given):
    model, threads, found = MODELS[name], given.threads, {}
    labels = [
        label
        for label in (*model.peers, *model.builds)
        if label == PEER or re.search(given.builds, label)
    ]
    if model.published and "accuracy" in given.only:
        found["accuracy"] = {label: _accuracy(name, label, threads) for label in labels}
    ids = random_ids(name, CAPACITY)
    if model.lengths and "speed" in given.only:
        folders = {label: folder_of(name, label) for label in labels}
        lengths = given.lengths or model.lengths
        races = timing.prompts_and_tokens(folders, ids, lengths, threads, given.rounds)
        if not given.prepare:
            found["speed"] = [{"length": n, **laps, "correlation": c} for n, laps, c in races]
    if name != _MAIN or not {"load", "steps"} & {*given.only}:
        return found
    pair = {label: folder_of(name, label) for label in (PEER, _MAIN_BUILD)}
    if "load" in given.only:
        peak = partial(processes.peak_mib, threads=threads)
        found["peak_mib"] = {k: _remembered(f, ["peak", threads], peak) for k, f in pair.items()}
        if not given.prepare:
            laps = [{k: processes.load_seconds(f, threads) for k, f in pair.items()} for _ in "123"]
            found["load"] = {label: [lap[label] for lap in laps] for label in pair}
    if "steps" in given.only and not given.prepare:
        found["steps"] = timing.other_steps(pair, ids, threads, given.rounds)
    return found


def _machine(threads):
    described = Path("/proc/cpuinfo").read_text()
    name = re.search(r"model name\s*: (.*)", described)
    vectors = "with VNNI" if "vnni" in described else "without VNNI"
    processor = f"{name[1]} {vectors}" if name else "an unnamed processor"
    return {"processor": processor, "threads": threads} | {n: version(n) for n in _RUNTIMES}


def _arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--prepare", action="store_true", help="time nothing")
    parser.add_argument("--json", type=Path, help="where to write every figure")
    parser.add_argument("--chart", type=Path, help="where to draw speed against accuracy")
    parser.add_argument("--processor", help="its name, where the system gives a vague one")
    parser.add_argument("--only", nargs="+", choices=_PARTS, default=_PARTS)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=_USUAL)
    parser.add_argument("--builds", default="", help="a regular expression for their names")
    parser.add_argument("--lengths", nargs="+", type=int, help="default: those of the targets")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=12, help="of decoding, at each length")
    return parser.parse_args()


def main():
    given = _arguments()
    if given.chart:  # a missing library must not show only at the end
        from tests.bench.cpu import chart
    results = {"machine": _machine(given.threads), "models": {}}
    if given.processor:
        results["machine"]["processor"] = given.processor
    for name in given.models:
        print(MODELS[name].title, file=sys.stderr, flush=True)
        results["models"][name] = _measure(name, given)
    if "commands" in given.only and not given.prepare:
        results["commands"] = processes.command_seconds()
    if given.json:
        given.json.write_text(json.dumps(results, indent=1) + "\n")
    print(*report.tables(results), sep="\n\n")
    if given.chart:
        chart.draw(results, given.chart)


if __name__ == "__main__":
    main()
