"""The times and the attention kernels of full-size models, with random weights."""

import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import attnc
from attnc import manifest
from attnc.runtime.libraries import installed_release
from attnc.runtime.profiling import machine
from tests.bench.gpu import builder_graph, random_weights
from tests.bench.gpu.stepper import Stepper
from tests.support import ready

PEERS = {"builder": False, "builder-capture": True}
_WORD, _WARM_TOKENS = 11, 4  # ORT captures a graph in its first few runs


class Size(NamedTuple):
    """`layers` and `random_bytes` are None for all of them."""

    lengths: tuple[int, ...]
    prompts: int
    tokens: int
    layers: int | None = None
    random_bytes: int | None = None


FULL = Size((128, 8192, 32768), prompts=2, tokens=48)
SMALL = Size((128, 2048), prompts=1, tokens=4, layers=6, random_bytes=1 << 20)


def times(name, build, size):
    """Yields each length's result. A step is timed with its inputs and its logits on the GPU."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        folder, before = _folder(name, build, size, Path(scratch)), machine.device_memory()
        stepper = Stepper(folder, "cuda")
        for length in size.lengths:
            try:
                found = _timed(stepper, length, size)
            except RuntimeError as failure:  # too little memory, say
                found = {"error": str(failure)}
            if before is not None:
                found["mib"] = (machine.device_memory() - before) >> 20
            yield {"length": length, **found}


def kernels(name, build, size):
    """Yields, for each set of layers and each phase, the kernel that ran and the predicted one."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        folder = _folder(name, build, size, Path(scratch))
        groups = manifest.read(folder)["contract"]["kernels"]
        layers = {group["group"]: group["layers"] for group in groups}
        for use in attnc.profile(folder, length=2048, tokens=1).kernels:
            found = {"phase": use.phase, "predicted": use.predicted, "ran": list(use.ran)}
            yield {"group": use.group, "layers": layers[use.group], **found}


def _folder(name, build, size, scratch):
    if build in PEERS:
        folder = builder_graph.write(name, scratch / name, layers=size.layers, capture=PEERS[build])
    else:
        options = {"ort": installed_release(), "capacity": _room(max(size.lengths), size)}
        folder = ready.ready(name, scratch, layers=size.layers, **options, **ready.BUILDS[build])
    return random_weights.fill(folder, size.random_bytes)


def _room(length, size):
    """The builder's window-sized cache needs room for its whole window."""
    return max(length + _WARM_TOKENS + size.tokens, 1024) // 256 * 256 + 256


def _timed(stepper, length, size):
    def seconds(count):
        run = stepper.prepare([_WORD] * count)
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    stepper.start(_room(length, size))
    prompts = []
    for _ in range(1 + size.prompts):
        stepper.rewind()
        prompts.append(seconds(length))
    tokens = [seconds(1) for _ in range(_WARM_TOKENS + size.tokens)]
    return {
        "first_prefill_ms": 1e3 * prompts[0],
        "prefill_ms": 1e3 * statistics.median(prompts[1:]),
        "first_token_ms": 1e3 * tokens[0],
        "token_ms": 1e3 * statistics.median(tokens[_WARM_TOKENS:]),
    }
