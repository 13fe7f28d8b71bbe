"""The stand-in, seen from the process that has loaded it."""

import bisect
import ctypes
import functools
import itertools
import json
import re
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from attnc.backends import kernels
from tests.releases.tracing.records import Event, Node, Tensor
from tests.releases.tracing.stand_in import LIBRARY

# The compute capability, the multiprocessors, and the most shared memory of a block.
GPUS = {"a100": (8, 108, 166912), "h100": (9, 132, 232448)}

_LIBRARY_WORK = re.compile(
    r"(cudnn(ReduceTensor|\w+Forward|BackendExecute|OpTensor|AddTensor)"
    r"|cublas(LtMatmul|LtMatrixTransform|[SD]geam)|cudaGraphLaunch)$"
)
_ONE_NUMBER = 8  # bytes
_READ_BACK = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t)


@functools.cache
def _library():
    return ctypes.CDLL(LIBRARY)


def become(gpu):
    for name, value in zip(("major", "processors", "shared_opt_in"), GPUS[gpu], strict=True):
        ctypes.c_int.in_dll(_library(), f"trace_{name}").value = value


def on_an_a100(kernel):
    """Before SM 90, Flash takes cuDNN's place."""
    return kernels.FLASH if kernel == kernels.CUDNN else kernel


def allocated(counter="live"):
    return ctypes.c_size_t.in_dll(_library(), f"trace_{counter}").value


def without_arena():
    """Provider options that send each of ORT's allocations straight to the stand-in."""
    functions = {"alloc": _library().trace_allocate, "free": _library().trace_free}
    return {
        f"gpu_external_{key}": str(ctypes.cast(function, ctypes.c_void_p).value)
        for key, function in functions.items()
    }


def on_a_users_stream():
    """genai gives ORT a stream of its own. The stand-in takes any address for one."""
    return {"user_compute_stream": str(ctypes.cast(_library().trace_free, ctypes.c_void_p).value)}


@dataclass
class Recording:
    """`timed` pairs nanoseconds with events.

    `peak`, and what is `kept` at the end, are bytes above what was allocated at the start.
    """

    peak: int = 0
    kept: int = 0
    error: str | None = None
    timed: tuple = ()

    @property
    def events(self):
        return [event for _, event in self.timed]

    def captured(self):
        """The part that a CUDA graph recorded, or None."""
        names = [event.name for event in self.events]
        if "end capture" not in names:
            return None
        begin, end = names.index("begin capture"), names.index("end capture")
        return Recording(timed=self.timed[begin:end])


@contextmanager
def recording(reads=(), first=()):
    """Log what the block asks of the device. If it fails, the message is kept as `error`.

    `reads` are a `Step`'s. The values in `first` are each read once, before those.
    """
    result, before = Recording(), allocated()
    hook, answer = ctypes.c_void_p.in_dll(_library(), "trace_read_back"), _answering(reads, first)
    with tempfile.NamedTemporaryFile("r") as log:
        hook.value = ctypes.cast(answer, ctypes.c_void_p).value
        _library().trace_start(log.name.encode())
        try:
            yield result
        except RuntimeError as failure:
            result.error = str(failure)
        finally:
            _library().trace_stop()
            hook.value = None
        result.timed = tuple(_parse(log.read()))
    result.peak, result.kept = allocated("peak") - before, allocated() - before
    invalid = next((event for event in result.events if event.kind == "invalid"), None)
    result.error = result.error or (invalid and f"a GPU would refuse this grid: {invalid}")


def _answering(reads, first):
    once = [np.asarray(value).tobytes() for value in first]
    values = [np.asarray(value).tobytes() for value in reads]
    turns = {len(v): itertools.cycle([w for w in values if len(w) == len(v)]) for v in values}

    def answer(address, size):
        if once and len(once[0]) == size:
            ctypes.memmove(address, once.pop(0), size)
        elif size in turns:
            ctypes.memmove(address, next(turns[size]), size)
        elif size <= _ONE_NUMBER:  # an arena would give whatever it last held there
            ctypes.memset(address, 0, size)

    return _READ_BACK(answer)


_DEMANGLED = {}


def _parse(log):
    lines = [line.split("\t") for line in log.splitlines()]
    if new := list({name for _, _, name, _ in lines if name[:2] == "_Z"} - _DEMANGLED.keys()):
        plain = subprocess.check_output(["c++filt"], input="\n".join(new), text=True)
        _DEMANGLED.update(zip(new, plain.splitlines(), strict=True))
    for moment, kind, name, numbers in lines:
        kind = "library" if kind == "call" and _LIBRARY_WORK.match(name) else kind
        yield int(moment), Event(kind, _DEMANGLED.get(name, name), tuple(map(int, numbers.split())))


class Profile:
    """ORT's profile of a session, which tells when each node ran. Reading it ends the profiling."""

    def __init__(self, session, folder):
        origin = session.get_profiling_start_time_ns()
        records = json.loads(Path(session.end_profiling()).read_text(), strict=False)
        self._folder = folder
        spans = (
            (origin + 1000 * r["ts"], origin + 1000 * (r["ts"] + r["dur"] + 1), r)
            for r in records
            if r["name"].endswith("_kernel_time")
        )
        self._spans = sorted(spans, key=lambda span: (span[0], -span[1]))

    def nodes(self, start, end, timed):
        """The nodes that began between two moments, each with the events that it caused."""
        spans = [span for span in self._spans if start <= span[0] <= end]
        starts, nodes = [span[0] for span in spans], [self._node(span[2]) for span in spans]
        outside = Node("(outside any node)")
        for moment, event in timed:
            index = bisect.bisect(starts, moment) - 1
            inside = index >= 0 and moment <= spans[index][1]
            (nodes[index] if inside else outside).events.append(event)
        return [*nodes, outside]

    def _node(self, record):
        name, facts = record["name"].removesuffix("_kernel_time"), record["args"]
        inputs, outputs = (
            tuple(Tensor(t, tuple(shape)) for each in facts[key] for t, shape in each.items())
            for key in ("input_type_shape", "output_type_shape")
        )
        on_host = facts["provider"] == "CPUExecutionProvider"
        read = max(int(facts["activation_size"]) - self._folder.outer_weights.get(name, 0), 0)
        attributes = self._folder.attributes.get(name, {})
        return Node(name, facts["op_name"], on_host, inputs, outputs, read, attributes)
