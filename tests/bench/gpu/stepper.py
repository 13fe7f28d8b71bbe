"""One sequence on plain ONNX Runtime, bound as genai binds it, so that a token can be replayed."""

import numpy as np
import onnx

from attnc.runtime.binding import Buffer, as_floats
from attnc.runtime.libraries import onnxruntime
from tests.support.genai_folder import GenaiFolder

_NOT_CAPTURED = -1
_CACHE_TYPES = {"tensor(float16)": "f16", "tensor(bfloat16)": "bf16"}


class Stepper:
    """For decoders with fixed buffers, by any exporter. Embeddings, if they are asked for, are
    random. On the CPU, a folder that is built for capture gets the same inputs, and no replay."""

    def __init__(self, path, device):
        self._folder, self._device, self._starts = GenaiFolder(path), device, 0
        cuda = ("CUDAExecutionProvider", self._folder.provider_options)
        providers = [cuda if device == "cuda" else "CPUExecutionProvider"]
        self._session = onnxruntime().InferenceSession(
            self._folder.graph, self._folder.ort_options(), providers, enable_fallback=0
        )
        self._inputs = {given.name: given for given in self._session.get_inputs()}

    def start(self, room):
        """New caches. They have new addresses, so a token is captured afresh."""
        self._room, self._length, self._held = room, 0, {}
        self._binding, self._starts = self._session.io_binding(), self._starts + 1
        for name, given in self._inputs.items():
            if name.startswith("past_key_values."):
                _, heads, _, width = given.shape
                width = width if isinstance(width, int) else self._folder.decoder["head_size"]
                slots = self._folder.slots(int(name.split(".")[1]), room)
                shape, dtype = (1, heads, slots, width), _CACHE_TYPES[given.type]
                cache = self._held[name] = Buffer.zeros(shape, dtype, self._device)
                cache.bind_as_input(self._binding, name)
                cache.bind_as_output(self._binding, name.replace("past_key_values", "present"))
        logits = next(each for each in self._session.get_outputs() if each.name == "logits")
        self._logits = self._uploaded(np.zeros((1, 1, logits.shape[2]), _dtype(logits)))
        self._binding.bind_ortvalue_output("logits", self._logits)

    def rewind(self):
        self._length = 0

    def prepare(self, ids):
        """Uploads a step's inputs. Gives the function that runs it and waits for its end."""
        start, end = self._length, self._length + len(ids)
        self._length, captures = end, self._folder.captures
        arrays = {
            "input_ids": np.array([ids], np.int64),
            "attention_mask": (np.arange(self._room if captures else end) < end)[None],
            "position_ids": np.arange(start, end)[None],
        }
        if embeds := self._inputs.get("inputs_embeds"):
            shape = (1, len(ids), embeds.shape[2])
            arrays["inputs_embeds"] = np.random.default_rng(start).random(shape, np.float32)
        for name in arrays.keys() & self._inputs.keys():
            self._bind(name, arrays[name].astype(_dtype(self._inputs[name])))
        options = onnxruntime().RunOptions()
        if captures:
            graph = self._starts if len(ids) == 1 else _NOT_CAPTURED
            options.add_run_config_entry("gpu_graph_id", str(graph))

        def run():
            self._session.run_with_iobinding(self._binding, options)
            self._binding.synchronize_outputs()

        return run

    def step(self, ids):
        """The last token's logits."""
        self.prepare(ids)()
        return as_floats(self._logits)[0, 0]

    def _bind(self, name, array):
        """Each shape of an input keeps one address, as a replay needs."""
        if (key := (name, array.shape)) in self._held:
            self._held[key].update_inplace(array)
        else:
            self._held[key] = self._uploaded(array)
        self._binding.bind_ortvalue_input(name, self._held[key])

    def _uploaded(self, array):
        return onnxruntime().OrtValue.ortvalue_from_numpy(array, self._device, 0)


def _dtype(declared):
    element = onnx.TensorProto.DataType.Value(declared.type[len("tensor(") : -1].upper())
    return onnx.helper.tensor_dtype_to_np_dtype(element)
