"""What the tests ask another release's process to do."""

import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

from attnc import AttncError, Driver, manifest, probe
from attnc.runtime.genai_session import GenaiSession
from attnc.runtime.libraries import genai, onnxruntime
from attnc.runtime.probing.models import operators_in
from attnc.runtime.profiling import native_log
from attnc.verification.comparison import play
from attnc.verification.scenarios import scenarios, subject_of


def traces(folder, runtime, only=None, skip=()):
    """What `attnc verify`'s scenarios give, by name."""
    described = manifest.read(folder)
    session = {"driver": Driver, "genai": GenaiSession}[runtime](folder, threads=1)
    return {
        scenario.name: play(session, scenario, all_logits=described["contract"]["logits"] == "all")
        for scenario in scenarios(subject_of(described))
        if (runtime == "driver" or not scenario.needs_driver)
        and (only is None or scenario.name in only)
        and scenario.name not in skip
    }


def steps(folder, rows_of_each_step, outputs=()):
    """Each step's logits and named outputs, and whether the caches end up finite."""
    driver = Driver(folder, batch=len(rows_of_each_step[0]), threads=1)
    results = [
        {"last": driver.step(rows), **{name: driver.output(name) for name in outputs}}
        for rows in rows_of_each_step
    ]
    return results, all(np.isfinite(cache.numpy()).all() for cache in driver.caches.values())


def refusal(function, *arguments):
    """The message that a job fails with, or None."""
    try:
        with native_log.captured(native_log.FATAL):
            function(*arguments)
    except AttncError as failure:
        return str(failure)
    return None


def generate(folder, prompt, count):
    """Greedy tokens from stock genai, on the emitted config as it is."""
    og = genai()
    model = og.Model(str(folder))
    generator = og.Generator(model, og.GeneratorParams(model))
    generator.append_tokens(np.array([prompt], np.int32))
    for _ in range(count):
        if not generator.is_done():
            generator.generate_next_token()
    return og.__version__, generator.get_sequence(0).tolist()


def with_adapter(folder, name, ids):
    """The last logits from genai and from the driver."""
    return [kind(folder, threads=1, adapter=name).step([ids])[0] for kind in (GenaiSession, Driver)]


def uploads_for_a_token(folder, adapter):
    """The bytes that a later token sends to the stand-in for the GPU."""
    from tests.releases.tracing import device

    session = Driver(folder, threads=1, adapter=adapter)
    with device.recording():
        session.step([[20, 21]])
        session.step([[22]])
    with device.recording() as run:
        session.step([[23]])
    assert not run.error
    return sum(event.numbers[0] for event in run.events if event.name == "to_device")


def run_guard(model, provider="CPUExecutionProvider"):
    """The operators left after loading a guarded graph, or the error from loading or running it."""
    options = onnxruntime().SessionOptions()
    options.log_severity_level = native_log.FATAL
    options.graph_optimization_level = onnxruntime().GraphOptimizationLevel.ORT_ENABLE_BASIC
    with tempfile.TemporaryDirectory() as scratch, native_log.captured(native_log.FATAL):
        options.optimized_model_filepath = f"{scratch}/optimised.onnx"
        try:
            session = onnxruntime().InferenceSession(model, options, [provider], enable_fallback=0)
            session.run(None, {"x": np.array([7], np.int64)})
        except Exception as failure:
            return str(failure)
        return operators_in(Path(options.optimized_model_filepath))


def probe_without_numbers(**options):
    """The findings of a CUDA probe in which anything that runs counts as right."""
    with mock.patch("attnc.runtime.probing.runner._fault", return_value=""):
        return probe(provider="cuda", **options).findings


def with_path(path, function, *arguments, **options):
    with mock.patch.dict("os.environ", PATH=path):
        return function(*arguments, **options)


def provider_options(folder):
    return Driver(folder).session.get_provider_options()["CUDAExecutionProvider"]
