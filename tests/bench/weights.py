"""Compile time and memory: `python -m tests.bench.weights`. Needs 12 GB of free disk, on Linux."""

import argparse
import compileall
import shutil
import statistics
import tempfile
from pathlib import Path

import attnc
from attnc.checkpoints.locate import locate
from attnc.columns import aligned
from attnc.frontend.load import load
from attnc.resources import SPECS
from tests.bench.meters import ATTNC, measured
from tests.bench.models import checkpoint, write_random_weights
from tests.bench.peer import CACHE, builder_command

SMOLLM2 = SPECS / "smollm2.kv"
ONE_TOKEN = ("Hello", "--max-tokens", "1")


def fresh(command, out):
    shutil.rmtree(out, ignore_errors=True)
    return measured(command)


def generate(folder, vocab, hidden, mlp, layers):
    """A spec and a bf16 checkpoint of SmolLM2's family with these sizes."""
    text = SMOLLM2.read_text().replace("repeat(global, 30)", f"repeat(global, {layers})")
    sizes = f"vocab = {vocab}, hidden = {hidden}, mlp = {mlp}"
    folder.mkdir()
    spec = folder / "model.kv"
    spec.write_text(text.replace("vocab = 49152, hidden = 576, mlp = 1536", sizes))
    size = write_random_weights(load(spec, {}).model, folder / "model.safetensors")
    return [*ATTNC, "compile", spec, "--weights", folder, "-o", folder / "out"], size


def against_the_builder(scratch, repeats):
    source, out = locate(load(SMOLLM2, {}).model.checkpoint), scratch / "out"
    ours = [*ATTNC, "compile", SMOLLM2, "--weights", source, "-o", out]
    cases = {
        "genai model builder": lambda: fresh(builder_command(source, out), out),
        "attnc compile": lambda: fresh(ours, out),
        "again, up to date": lambda: measured(ours),
        "attnc run, to the first token": lambda: measured([*ATTNC, "run", out, *ONE_TOKEN]),
        "again, another form": lambda: measured([*ours, "--form", "maskless"]),
        "attnc explain": lambda: measured([*ATTNC, "explain", SMOLLM2]),
    }
    runs = [{name: run() for name, run in cases.items()} for _ in range(repeats)]
    seconds = {name: statistics.median(run[name].seconds for run in runs) for name in cases}
    yield ["SmolLM2, f32", "seconds", "ratio", "peak MiB"]
    for name, taken in seconds.items():
        ratio = taken / seconds["genai model builder"]
        peak = max(run[name].peak_mib for run in runs)
        yield [name, f"{taken:.2f}", f"{ratio:.2f}", f"{peak:.0f}"]


def quantising(scratch, _):
    """Both exporters, from nothing. attnc's digest of the checkpoint is not remembered."""
    source, out = checkpoint("qwen3", CACHE / "qwen3"), scratch / "out"
    ours = [
        *ATTNC,
        "compile",
        source / "model.kv",
        "--weights",
        source,
        "--quant",
        "int4",
        "-o",
        out,
    ]
    costs = {"attnc compile": measured(ours, XDG_CACHE_HOME=str(scratch))}
    costs["genai model builder"] = fresh(builder_command(source, out, "int4"), out)
    yield ["Qwen3-0.6B, int4", "CPU seconds", "peak MiB"]
    for name, cost in costs.items():
        yield [name, f"{cost.cpu_seconds:.1f}", f"{cost.peak_mib:.0f}"]


def memory(scratch, _):
    command, size = generate(scratch / "large", vocab=262144, hidden=2304, mlp=9216, layers=22)
    yield [f"{size / 1e9:.2f} GB, {262144 * 2304 * 2 / 1e9:.2f} GB table", "seconds", "peak MiB"]
    for flags in (["--dtype", "f32"], ["--dtype", "f16"], ["--quant", "int8"], ["--quant", "int4"]):
        taken, _, peak = fresh([*command, *flags], scratch / "large" / "out")
        yield [" ".join(flags), f"{taken:.1f}", f"{peak:.0f}"]


def growth(scratch, repeats):
    yield ["SmolLM2 times", "GB", "seconds", "seconds a GB", "peak MiB"]
    for times in (1, 2, 5, 10):
        folder = scratch / f"times-{times}"
        command, size = generate(folder, 49152 * times, 576, 1536, 30 * times)
        runs = [fresh(command, folder / "out") for _ in range(repeats)]
        taken, gigabytes = statistics.median(run.seconds for run in runs), size / 1e9
        peak = max(run.peak_mib for run in runs)
        yield [
            str(times),
            f"{gigabytes:.2f}",
            f"{taken:.1f}",
            f"{taken / gigabytes:.1f}",
            f"{peak:.0f}",
        ]
        shutil.rmtree(folder)


if __name__ == "__main__":
    parts = {"builder": against_the_builder, "int4": quantising, "memory": memory, "growth": growth}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    compileall.compile_dir(Path(attnc.__file__).parent, quiet=1)  # as an installed wheel is
    for part in [given.only] if given.only else parts:
        with tempfile.TemporaryDirectory() as scratch:
            print(aligned([*parts[part](Path(scratch), given.repeats)]), end="\n\n", flush=True)
