"""What can be learnt of any genai model folder, a peer's included."""

from __future__ import annotations

import mmap
from contextlib import suppress

import numpy as np

from attnc.diagnostics import AttncError
from attnc.options import DType, Quant
from attnc.runtime.genai_session import GenaiSession
from attnc.runtime.libraries import reporting
from attnc.runtime.session import Array

_QUANTISED_OPERATORS = (b"MatMulNBits", b"DequantizeLinear", b"MatMulInteger")


def precision(session: GenaiSession) -> tuple[DType, Quant]:
    """Call it after a step. A peer's quantised graph is taken for int4, the looser of the two."""
    if session.contract:
        return session.contract["dtype"], session.contract["quant"]
    graph = session.folder / session.config["model"]["decoder"].get("filename", "model.onnx")
    with graph.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        quantised = any(data.find(name) >= 0 for name in _QUANTISED_OPERATORS)
    cache = _cache(session, "key", 0)
    dtype: DType = "bf16" if cache is None else "f32" if cache.dtype == np.float32 else "f16"
    return dtype, "int4" if quantised else "none"


def cache_bytes(session: GenaiSession) -> int | None:
    """The size of the buffers that genai really holds now. None if it cannot show them."""
    if session.contract:
        states = session.contract["states"]
        layers = sorted({state["layer"] for state in states if state["name"].endswith(".key")})
    else:
        layers = list(range(session.config["model"]["decoder"].get("num_hidden_layers", 0)))
    caches = (_cache(session, part, layer) for layer in layers for part in ("key", "value"))
    return sum(cache.nbytes for cache in caches if cache is not None) or None


def _cache(session: GenaiSession, part: str, layer: int) -> Array | None:
    """None for a layer that owns no cache, and for bf16, which genai cannot hand to NumPy."""
    outputs = session.config["model"]["decoder"].get("outputs", {})
    name = outputs.get(f"present_{part}_names", f"present.%d.{part}").replace("%d", str(layer))
    with suppress(AttncError), reporting(name):
        return np.asarray(session.generator().get_output(name))
    return None
