"""Traces an image tower on plain ONNX Runtime."""

import tempfile
import time

import numpy as np

from attnc.runtime import images
from attnc.runtime.libraries import onnxruntime
from attnc.runtime.profiling import native_log
from tests.releases.tracing import decoder, device
from tests.releases.tracing.folders import HollowFolder
from tests.releases.tracing.records import Step, Trace


def trace(source, tokens):
    """One image of about so many tokens."""
    with tempfile.TemporaryDirectory() as scratch, native_log.captured(native_log.FATAL):
        folder = HollowFolder(source, scratch)
        entry = folder.manifest["contract"]["media"]
        media = images.made_up(entry, [tokens], np.random.default_rng(0))
        [image] = images.split(media, entry)
        # A list's graph reads back how many patches are real.
        real = np.int32(image.tokens * images.described(entry)["merge"] ** 2)
        reads = [real] if images.PATCH_POSITIONS in media else []
        before = device.allocated()
        session = decoder.load(folder, arena=False, profiled=True, graph="vision.onnx")
        loaded, binding = device.allocated() - before, session.io_binding()
        for name, array in media.items():
            binding.bind_ortvalue_input(
                name, onnxruntime().OrtValue.ortvalue_from_numpy(array, "cuda")
            )
        binding.bind_output("image_features", "cuda")
        start = time.time_ns()
        with device.recording(reads) as run:
            session.run_with_iobinding(binding)
        span = start, time.time_ns()
        result = Trace(Step(0, image.tokens), loaded, 0, run.peak, run.error, events=run.events)
        if not run.error:
            result.nodes = device.Profile(session, folder).nodes(*span, run.timed)
    return result
