"""Traces steps of a decoder on plain ONNX Runtime, with its tensors bound as genai binds them."""

import gc
import re
import tempfile
import time

import onnx

from attnc.runtime.libraries import onnxruntime
from attnc.runtime.profiling import native_log
from tests.releases.tracing import device
from tests.releases.tracing.folders import HollowFolder
from tests.releases.tracing.records import Trace

_ROOM_ALIGNMENT = 16


def mapped_weights():
    """Provider options under which weights are mapped, and not read, on their way to the device."""
    reads_by_default = tuple(map(int, onnxruntime().__version__.split(".")[:2])) >= (1, 32)
    return {"external_data_loader_reading_threads": "0"} if reads_by_default else {}


def trace(source, steps, capture, arena):
    with tempfile.TemporaryDirectory() as scratch, native_log.captured(native_log.FATAL):
        folder = HollowFolder(source, scratch)
        gc.collect()  # an earlier session must not free its memory in the middle of this one
        before = device.allocated()
        session = load(folder, capture=capture, arena=arena, profiled=True)
        loaded = device.allocated() - before
        runs = [_run(session, folder, step, loaded, capture, i) for i, step in enumerate(steps)]
        profile = device.Profile(session, folder)
    for result, span, timed in runs:
        result.nodes = profile.nodes(*span, timed)
    return [result for result, _, _ in runs]


def load(folder, *, capture=False, arena=True, profiled=False, graph=None):
    """The session of the decoder or another `graph`, with the options that genai would set."""
    options = folder.ort_options()
    options.enable_profiling = profiled
    options.profile_file_prefix = str(folder.path / "profile")
    provider = folder.provider_options | mapped_weights()
    provider["enable_cuda_graph"] = str(int(capture))
    provider |= device.on_a_users_stream() if arena or capture else device.without_arena()
    try:
        return onnxruntime().InferenceSession(
            folder.path / graph if graph else folder.graph,
            options,
            [("CUDAExecutionProvider", provider)],
            enable_fallback=0,
        )
    except Exception as failure:  # ORT's own types do not cross between processes
        raise RuntimeError(str(failure)) from None


def bind(session, folder, step, capture=False):
    """A step's binding, the bytes of its caches, and those of its other inputs and logits."""
    room = step.room or -(-(step.past + step.new) // _ROOM_ALIGNMENT) * _ROOM_ALIGNMENT
    binding = session.io_binding()
    caches = _bind_states(session, binding, folder, step, room)
    given = _bind_step(session, binding, step, room if capture else step.past + step.new)
    return binding, caches, given


def _run(session, folder, step, loaded, capture, index):
    options = onnxruntime().RunOptions()
    if capture:
        options.add_run_config_entry("gpu_graph_id", str(index + 1))
    binding, caches, given = bind(session, folder, step, capture)

    # The first run also does what is done only once, and captures.
    with device.recording(step.reads) as first:
        session.run_with_iobinding(binding, options)
    result = Trace(step, loaded, caches, given + first.peak, first.error)
    if first.error:
        return result, (0, 0), ()
    start = time.time_ns()
    with device.recording(step.reads) as second:
        session.run_with_iobinding(binding, options)
    span, shown, result.error = (start, time.time_ns()), second, second.error
    if capture:
        shown, result.replay = first.captured(), second.events
        span = shown.timed[0][0], shown.timed[-1][0]
    result.events, result.peak = shown.events, max(result.peak, given + first.kept + second.peak)
    return result, span, shown.timed


def _bind_states(session, binding, folder, step, room):
    """Gives their bytes. A state with a length is a cache, and one without is replaced."""
    shared, total = not folder.manifest and folder.config.get("search") and folder.fixed_buffers, 0
    for given in session.get_inputs():
        if not given.name.startswith("past"):
            continue
        present = re.sub(r"^past(_key_values)?", "present", given.name)
        shape = [step.batch, *given.shape[1:]]
        shapes = [shape]
        if given.name.endswith((".key", ".value")) and not isinstance(shape[3], int):
            shape[3] = folder.decoder["head_size"]
        if not all(isinstance(size, int) for size in shape):
            layer = int(re.search(r"\d+", given.name)[0])
            grown = step.past, step.past + step.new
            lengths = [folder.slots(layer, room)] if folder.fixed_buffers else grown
            shapes = [[s if isinstance(s, int) else n for s in shape] for n in lengths]
        elif not (shared or present in folder.written_in_place):
            shapes = [shape, shape]
        buffers = [_empty(shape, given.type) for shape in shapes]
        binding.bind_ortvalue_input(given.name, buffers[0])
        binding.bind_ortvalue_output(present, buffers[-1])
        total += sum(buffer.tensor_size_in_bytes() for buffer in buffers)
    return total


def _bind_step(session, binding, step, mask_length):
    """Binds the other inputs and the logits, and gives their bytes."""
    before = device.allocated()
    for given in session.get_inputs():
        if not given.name.startswith("past"):
            length = mask_length if given.name == "attention_mask" else step.new
            shape = [step.batch, length, *given.shape[2:]][: len(given.shape)]
            if given.shape[1:] == ["batch", "sequence"]:  # positions with several axes
                shape = [given.shape[0], step.batch, step.new]
            binding.bind_ortvalue_input(given.name, _empty(shape, given.type))
    for output in session.get_outputs():
        if output.name == "logits":
            shape = [step.batch, 1 if output.shape[1] == 1 else step.new, output.shape[2]]
            binding.bind_ortvalue_output("logits", _empty(shape, output.type))
        elif not output.name.startswith("present"):
            binding.bind_output(output.name, "cuda")
    return device.allocated() - before


def _empty(shape, type_name):
    element = onnx.TensorProto.DataType.Value(type_name[len("tensor(") : -1].upper())
    return onnxruntime().OrtValue.ortvalue_from_shape_and_type(shape, element, "cuda", 0)
