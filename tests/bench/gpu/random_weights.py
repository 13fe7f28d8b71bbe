"""Gives a folder that has no weights random ones, quickly and in little room."""

import json

import numpy as np
import onnx
from onnx import helper

from attnc import manifest
from tests.support.genai_folder import graphs_in

_PATTERN = 1 << 22  # elements
_SPREAD = 0.02


def fill(folder, most=None):
    """All tensors of a type read the start of one file. A GPU still holds each by itself.

    Beyond `most` bytes a file is zeros, which cost no disk but which a GPU multiplies faster.
    """
    sizes = {}
    for file in folder.glob("*.onnx"):
        model = onnx.load(file, load_external_data=False)
        for tensor in (t for graph in graphs_in(model.graph) for t in graph.initializer):
            if where := {entry.key: entry.value for entry in tensor.external_data}:
                element, length = tensor.data_type, where["length"]
                sizes[element] = max(sizes.get(element, 0), int(length))
                del tensor.external_data[:]
                for key, value in ("location", f"random-{element}.data"), ("length", length):
                    tensor.external_data.add(key=key, value=value)
        file.write_bytes(model.SerializeToString())
    for element, size in sizes.items():
        pattern = _pattern(helper.tensor_dtype_to_np_dtype(element))
        with (folder / f"random-{element}.data").open("wb") as data:
            while data.tell() < min(size, most or size):
                data.write(pattern)
            data.truncate(size)
    if (described := folder / manifest.FILE).exists():
        weights = {"location": "random", "revision": None, "fingerprint": ""}
        described.write_text(json.dumps(json.loads(described.read_text()) | {"weights": weights}))
    return folder


def _pattern(dtype):
    random = np.random.default_rng(0)
    if dtype == np.uint8:
        return random.bytes(_PATTERN)
    return (random.standard_normal(_PATTERN, np.float32) * _SPREAD).astype(dtype).tobytes()
