"""Trace steps of a model folder on the CUDA provider, with no GPU. Run `.ci/releases` once first.

python -m tests.releases.tracing FOLDER --step 8191:1 --step 0:2048 --nodes layers.5/
"""

import argparse
from collections import Counter
from pathlib import Path

import numpy as np

from tests.releases.installed import CUDA_PINS, NEWEST
from tests.releases.tracing import trace, trace_genai
from tests.releases.tracing.device import GPUS
from tests.releases.tracing.records import MIB, Step


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, help="a model folder, with or without its weights")
    add("--step", action="append", required=True, metavar="PAST:NEW", help="may be repeated")
    add("--batch", type=int, default=1)
    add("--room", type=int, help="genai's max_length; by default just enough")
    add("--read", action="append", default=[], metavar="N,N", help="int64s that a copy reads back")
    add("--ort", choices=CUDA_PINS, default=NEWEST)
    add("--gpu", choices=GPUS, default="a100")
    add("--arena", action="store_true", help="give the sizes that ORT's arena reserves")
    add("--capture", action="store_true", help="capture each step, and replay it")
    add("--genai", action="store_true", help="run the step as a prompt in genai, then 3 tokens")
    add("--requests", type=int, default=3, help="how often genai runs it, on one loaded model")
    add("--chunk", type=int, help="genai's chunk_size")
    add("--nodes", metavar="PATTERN", help="list the launches of the nodes whose names match")
    add("--layers", action="store_true", help="give each layer's launches and MiB moved")
    given = parser.parse_args()

    reads = tuple(np.array(values.split(","), np.int64) for values in given.read)
    sizes = (map(int, step.split(":")) for step in given.step)
    steps = [Step(*size, given.batch, given.room, reads) for size in sizes]
    if given.genai:
        search = {"chunk_size": given.chunk} if given.chunk else {}
        traces = trace_genai(
            given.folder, steps[0], gpu=given.gpu, requests=given.requests, **search
        )
    else:
        options = {"pin": given.ort, "gpu": given.gpu, "capture": given.capture}
        traces = trace(given.folder, *steps, arena=given.arena, **options)
    for traced in traces:
        print(traced, *(f"  on the CPU: {n.op} {n.name}" for n in traced.on_cpu[:10]), sep="\n")
        if given.layers:
            print(*_by_layer(traced), sep="\n")
        for line in traced.listing(given.nodes) if given.nodes else ():
            print(line)


def _by_layer(traced):
    launches, moved = Counter(), Counter()
    for node in traced.nodes:
        launches[node.layer] += node.launches
        moved[node.layer] += node.moved
    alike = {}
    for layer, count in launches.items():
        kernels = sorted({node.kernel for node in traced.attention if node.layer == layer})
        figures = ", ".join([f"{count} launches", f"{moved[layer] / MIB:.1f} MiB", *kernels])
        alike.setdefault(figures, []).append("outside" if layer is None else str(layer))
    return [f"  {figures}: {' '.join(layers)}" for figures, layers in alike.items()]


if __name__ == "__main__":
    main()
