"""Turns graphs into bytes, if need be in a second process while the caller writes the weights.

Importing ONNX takes longer than writing a small model's weights, and it holds the interpreter's
lock throughout, so a thread would gain nothing.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress

from attnc.emission.graph import Graph
from attnc.targets.target import Target

# The child finds its modules where this process does, and never in the current folder by itself.
_CHILD = """
import gc, os, pickle, sys
gc.disable()
sys.path[:] = pickle.load(sys.stdin.buffer)
from attnc.emission.serialising import serialise
pickle.dump(serialise(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
sys.stdout.flush()
os._exit(0)
"""


def serialise(
    graphs: Mapping[str, Graph], target: Target, offsets: Mapping[str, int]
) -> dict[str, bytes]:
    if not graphs:
        return {}
    from attnc.emission.onnx_model import to_bytes

    return {name: to_bytes(graph, target, offsets) for name, graph in graphs.items()}


@contextmanager
def serialising(
    graphs: Mapping[str, Graph], target: Target, offsets: Mapping[str, int], *, aside: bool
) -> Iterator[Callable[[], dict[str, bytes]]]:
    """Yields a function that waits for the files. If a child fails, it does the work itself."""
    child = None
    with ExitStack() as stack:
        if aside and graphs and _worth_a_child():
            with suppress(OSError), tempfile.TemporaryFile() as request:
                pickle.dump(sys.path, request)
                pickle.dump((graphs, target, offsets), request)
                request.seek(0)
                command = [sys.executable, "-P", "-c", _CHILD]
                child = subprocess.Popen(
                    command, stdin=request, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
                )
                stack.enter_context(child)
                stack.callback(child.kill)

        def result() -> dict[str, bytes]:
            if child:
                with suppress(pickle.UnpicklingError, EOFError):
                    return dict(pickle.loads(child.communicate()[0]))
            return serialise(graphs, target, offsets)

        yield result


def _worth_a_child() -> bool:
    is_python = sys.executable and not getattr(sys, "frozen", False)
    return bool(is_python) and "onnx_ir" not in sys.modules and (os.cpu_count() or 1) > 1
