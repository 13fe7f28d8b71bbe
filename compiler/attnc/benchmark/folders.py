"""What can be learnt of any genai model folder, a peer's included."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from attnc import manifest
from attnc.diagnostics import AttncError
from attnc.runtime.foreign import read_foreign
from attnc.runtime.genai_session import GenaiSession, read_config
from attnc.runtime.libraries import reporting
from attnc.runtime.session import Array
from attnc.verification.scenarios import Described, Subject, subject_of

_MODEL_FILES = (".onnx", ".data", ".onnx_data")


@dataclass(frozen=True)
class Entrant:
    """`size` is the bytes of the graphs and their data files."""

    folder: Path
    contract: manifest.Contract
    subject: Subject
    size: int


def entrant(folder: Path) -> Entrant:
    read_config(folder)
    if (folder / manifest.FILE).exists():
        own = manifest.read(folder)
        described = Described(contract=own["contract"], tokens=own["tokens"])
        files = [folder / name for name in own["files"]]
    else:
        foreign = read_foreign(folder)
        described = Described(contract=foreign.contract, tokens=foreign.tokens)
        files = [*folder.iterdir()]
    size = sum(f.stat().st_size for f in files if f.suffix in _MODEL_FILES and f.is_file())
    return Entrant(folder, described["contract"], subject_of(described), size)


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
