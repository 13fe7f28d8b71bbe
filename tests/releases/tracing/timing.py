"""The host's CPU time for one token, in the process that has loaded the stand-in.

Kernels do nothing and launches are free, so this is ORT's and genai's own work: a floor under a
token's time on any GPU.
"""

import statistics
import tempfile
import time
from contextlib import ExitStack
from typing import NamedTuple

from attnc.runtime.profiling import native_log
from tests.releases.tracing import decoder, device, generator
from tests.releases.tracing.folders import HollowFolder
from tests.releases.tracing.records import LAUNCHES, Step

_ROUNDS, _EACH = 21, 10


class Cost(NamedTuple):
    seconds: float
    launches: int


def race(sources, past, room, through_genai):
    """A `Cost` for each folder. They take turns, so that noise falls on all alike."""
    start = _in_genai if through_genai else _in_ort
    with ExitStack() as stack:
        stack.enter_context(native_log.captured(native_log.FATAL))
        scratches = [stack.enter_context(tempfile.TemporaryDirectory()) for _ in sources]
        folders = map(HollowFolder, sources, scratches)
        tokens = [start(folder, past, room) for folder in folders]
        rounds = [[_seconds(token) for token in tokens] for _ in range(_ROUNDS)]
        medians = map(statistics.median, zip(*rounds, strict=True))
        return list(map(Cost, medians, map(_launches, tokens)))


def _in_ort(folder, past, room):
    """Nothing is captured, so that a folder built for capture shows what a replay would launch."""
    session = decoder.load(folder)
    binding, *_ = decoder.bind(session, folder, Step(past, 1, room=room), folder.captures)
    return lambda: session.run_with_iobinding(binding)


def _in_genai(folder, past, room):
    if not folder.manifest:  # the builder's config turns capture on, or off, by its own rules
        folder.decoder["session_options"]["provider_options"][0]["cuda"]["enable_cuda_graph"] = "0"
    model, prompt = generator.load(folder), Step(0, past, room=room)
    started, run = generator.prompted(model, folder, prompt, 0, {"do_sample": False})
    if run.error:
        raise RuntimeError(run.error)
    return started.generate_next_token


def _seconds(token):
    token()
    start = time.thread_time()
    for _ in range(_EACH):
        token()
    return (time.thread_time() - start) / _EACH


def _launches(token):
    with device.recording() as run:
        token()
    return sum(event.kind in LAUNCHES for event in run.events)
