"""The file of an int8 cache's scales, which `attnc calibrate` writes and `compile` reads."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnc.checkpoints.adapters import open_weights
from attnc.checkpoints.fingerprint import file_digest
from attnc.diagnostics import error
from attnc.ir.model import Model
from attnc.lowering.int8_cache import with_scales
from attnc.lowering.plan import Plan
from attnc.textfiles import read_json, replace_file

FORMAT = 1
_KIND = "attnc cache scales"
_AGAIN = "run `attnc calibrate` with this spec and checkpoint"

# By the name of each cache's input: [kv_heads, head_dim], the size of one step of int8.
Scales = Mapping[str, NDArray[np.float64]]


def calibrated(plan: Plan, checkpoint: Path) -> Plan:
    """The plan with the scales of its int8 cache, if it has one."""
    if not any(planned.int8 for planned in plan.groups):
        return plan
    if not plan.scales_file.exists():
        message = f"an int8 cache needs scales, and there is no `{plan.scales_file}`"
        raise error(message, plan.spec.spans.get("cache_dtype"), _AGAIN)
    digest = checkpoint_digest(checkpoint, plan.model)
    return with_scales(plan, _read_scales(plan.scales_file, plan.model, digest))


def checkpoint_digest(checkpoint: Path, model: Model) -> str:
    """Of the contents of the files that hold the model's weights, a merged adapter's included."""
    entries = [s for e in open_weights(checkpoint, model).entries.values() for s in e.sources]
    digests = sorted(map(file_digest, {entry.file for entry in entries}))
    return hashlib.sha256(" ".join(digests).encode()).hexdigest()


def write_scales(path: Path, scales: Scales, checkpoint: str, tokens: int) -> None:
    """`checkpoint` is its digest. Each head takes one line."""

    def heads(cache: NDArray[np.float64]) -> str:
        lines = (",".join(f"{scale:.3g}" for scale in head) for head in cache)
        return ",\n".join(f"[{line}]" for line in lines)

    about = json.dumps(
        {"kind": _KIND, "format": FORMAT, "checkpoint": checkpoint, "tokens": tokens}
    )
    caches = ",\n".join(f'"{name}": [\n{heads(cache)}]' for name, cache in scales.items())
    replace_file(path, f'{about[:-1]}, "scales": {{\n{caches}\n}}}}\n'.encode())


def require_replaceable(path: Path) -> None:
    """Refuses, ahead of a long run, a place that is missing or that holds some other file."""
    if not path.resolve().parent.is_dir():
        raise error(f"cannot write `{path}`: its folder does not exist")
    if path.exists() and not (path.is_file() and _KIND.encode() in _start_of(path)):
        hint = "remove it, or name another file with `--scales`"
        raise error(f"`{path}` exists, and `attnc calibrate` did not write it", hint=hint)


def _read_scales(path: Path, model: Model, checkpoint: str) -> Scales:
    """The scales of each of the model's caches, if they were made from that checkpoint."""
    data = read_json(path)
    version, found = data.get("format"), data.get("scales")
    if data.get("kind") == _KIND and type(version) is int and version > FORMAT:
        message = f"`{path}` has format {version}, and this attnc reads format {FORMAT}"
        raise error(message, hint="upgrade attnc")
    if (data.get("kind"), version) != (_KIND, FORMAT) or not isinstance(found, dict):
        raise error(f"`{path}` is not a file of scales", hint=_AGAIN)
    if data.get("checkpoint") != checkpoint:
        raise error(f"the scales in `{path}` were made from another checkpoint", hint=_AGAIN)
    caches = (state for state in model.states if state.update == "append")
    return {c.name: _checked(path, c.name, found.get(c.name), c.shape[::2]) for c in caches}


def _checked(path: Path, name: str, given: Any, shape: tuple[int, ...]) -> NDArray[np.float64]:
    try:
        scales = np.array(given, np.float64)
    except (TypeError, ValueError, OverflowError):
        scales = np.array(())
    if scales.shape != shape or not (np.isfinite(scales) & (scales >= 0)).all():
        wanted = f"{shape[0]} lists of {shape[1]} numbers, none negative"
        raise error(f"`{path}` does not give `{name}` {wanted}", hint=_AGAIN)
    return scales


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(256)
