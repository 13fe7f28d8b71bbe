"""What a process costs, what a decode step must read, and how fast this machine reads."""

import json
import math
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import onnx

from tests.bench.models import reach

ATTNC = [sys.executable, "-c", "from attnc.cli import main; main()"]
# A child inherits its parent's peak memory, so a small process starts the one that is measured.
_METER = (
    "import resource, subprocess, sys;"
    "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
    "used = resource.getrusage(resource.RUSAGE_CHILDREN);"
    "print([used.ru_utime + used.ru_stime, used.ru_maxrss / 1024])"
)
# Nodes that ORT folds into a weight when it loads the model.
_FOLDED = ("Cast", "Identity", "Reshape", "Transpose")


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_mib: float


def measured(command, **environment):
    """The cost of a whole process with its children. The peak is the largest one's. Linux only."""
    os.sync()  # or it would wait for the last run's writes
    start = time.perf_counter()
    metered = [sys.executable, "-Sc", _METER, *command]
    done = subprocess.run(metered, capture_output=True, text=True, env=os.environ | environment)
    if done.returncode:
        raise RuntimeError(done.stderr[-3000:])
    return Cost(time.perf_counter() - start, *json.loads(done.stdout))


def bandwidth(threads, size=1 << 29):
    """Bytes a second, at best, when these threads read a buffer far larger than the caches."""
    parts, seconds = np.array_split(np.ones(size // 4, np.float32), threads), []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(12):
            start = time.perf_counter()
            list(pool.map(np.max, parts))
            seconds.append(time.perf_counter() - start)
    return size / min(seconds)


def weight_bytes(folder):
    """The stored size of every tensor that the decoder's matrix products read whole."""
    graph = onnx.load(folder / "model.onnx", load_external_data=False).graph
    nodes = list(_nodes(graph))
    sources = {node.output[0]: node.input[0] for node in nodes if node.op_type in _FOLDED}
    read = set()
    for node in nodes:
        if "MatMul" in node.op_type or node.op_type == "Gemm":
            for name in node.input:
                while name in sources:
                    name = sources[name]
                read.add(name)
    tensors = (tensor for tensor in graph.initializer if tensor.name in read)
    item = onnx.helper.tensor_dtype_to_np_dtype
    return sum(math.prod(tensor.dims) * item(tensor.data_type).itemsize for tensor in tensors)


def cache_elements(model, length):
    """The numbers in the keys and values that one query sees."""
    groups = (layer.group for layer in model.attending)
    return sum(2 * g.kv_heads * g.head_dim * min(length, reach(model, g)) for g in groups)


def _nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _nodes(attribute.g)
