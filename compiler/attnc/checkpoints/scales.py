"""The file that `attnc calibrate` writes and `compile` reads."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnc.checkpoints.adapters import open_weights
from attnc.checkpoints.fingerprint import file_digest
from attnc.diagnostics import error
from attnc.ir.model import Model
from attnc.ir.program import Linear, Tensor, Weight
from attnc.textfiles import read_json, replace_file

FORMAT = 2
AGAIN = "run `attnc calibrate` with this spec and checkpoint"
_KIND = "attnc cache scales"


@dataclass(frozen=True)
class Calibration:
    """`checkpoint` is a digest. Format 1 has neither `mean_squares` nor `cache_divergence`.

    `scales` has [kv_heads, head_dim] for each cache, by its input's name: the size of one step of
    int8. `cache_divergence` is the mean KL that they cost. `mean_squares` has one for each channel
    of each linear's input, under the name of the first weight that multiplies that input.
    """

    checkpoint: str
    tokens: int
    scales: Mapping[str, Any]
    cache_divergence: float | None = None
    mean_squares: Mapping[str, Any] = field(default_factory=dict)


def linear_inputs(model: Model) -> dict[Tensor, str]:
    """The names under which `mean_squares` lists them."""
    tensors = reversed(model.decoder.tensors)
    return {t.inputs[0]: t.op.weight.name for t in tensors if isinstance(t.op, Linear)}


def checkpoint_digest(checkpoint: Path, model: Model) -> str:
    """Of the contents of the files that hold the model's weights, a merged adapter's included."""
    entries = [s for e in open_weights(checkpoint, model).entries.values() for s in e.sources]
    digests = sorted(map(file_digest, {entry.file for entry in entries}))
    return hashlib.sha256(" ".join(digests).encode()).hexdigest()


def write_calibration(path: Path, found: Calibration) -> None:
    """Each head and each input takes one line."""

    def line(numbers: Iterable[float], digits: int) -> str:
        return f"[{','.join(f'{number:.{digits}g}' for number in numbers)}]"

    def section(entries: Mapping[str, str]) -> str:
        return "{\n" + ",\n".join(f"{json.dumps(k)}: {v}" for k, v in entries.items()) + "\n}"

    about = {"kind": _KIND, "format": FORMAT, "checkpoint": found.checkpoint}
    about |= {"tokens": found.tokens, "cache_divergence": found.cache_divergence}
    heads = {name: ",\n".join(line(h, 3) for h in cache) for name, cache in found.scales.items()}
    scales = section({name: f"[\n{lines}]" for name, lines in heads.items()})
    squares = section({name: line(numbers, 2) for name, numbers in found.mean_squares.items()})
    text = f'{json.dumps(about)[:-1]}, "scales": {scales}, "mean_squares": {squares}}}\n'
    replace_file(path, text.encode())


def require_replaceable(path: Path) -> None:
    """Refuses, ahead of a long run, a place that is missing or that holds some other file."""
    if not path.resolve().parent.is_dir():
        raise error(f"cannot write `{path}`: its folder does not exist")
    if path.exists() and not (path.is_file() and _KIND.encode() in _start_of(path)):
        hint = "remove it, or name another file with `--scales`"
        raise error(f"`{path}` exists, and `attnc calibrate` did not write it", hint=hint)


def read_calibration(path: Path) -> Calibration:
    data = read_json(path)
    version = data.get("format")
    if data.get("kind") == _KIND and type(version) is int and version > FORMAT:
        message = f"`{path}` has format {version}, and this attnc reads format {FORMAT}"
        raise error(message, hint="upgrade attnc")
    match {"cache_divergence": None, "mean_squares": {}} | data:
        case {
            "format": 1 | 2,
            "checkpoint": str(checkpoint),
            "tokens": int(tokens),
            "scales": dict(scales),
            "cache_divergence": None | float() | int() as divergence,
            "mean_squares": dict(squares),
        } if data.get("kind") == _KIND:
            return Calibration(checkpoint, tokens, scales, divergence, squares)
    raise error(f"`{path}` is not a file of scales", hint=AGAIN)


def cache_scales(path: Path, found: Calibration, model: Model) -> dict[str, NDArray[np.float64]]:
    caches = (state for state in model.states if state.update == "append")
    return {c.name: _checked(path, c.name, found.scales.get(c.name), c.shape[::2]) for c in caches}


def mean_squares(path: Path, found: Calibration, model: Model) -> dict[Weight, Sequence[float]]:
    """For each weight whose input was measured."""
    of_input = {
        x: _checked(path, name, found.mean_squares[name], (x.width,)).tolist()
        for x, name in linear_inputs(model).items()
        if name in found.mean_squares
    }
    linears = ((t.op, t.inputs[0]) for t in model.decoder.tensors if isinstance(t.op, Linear))
    return {op.weight: of_input[x] for op, x in linears if x in of_input}


def _checked(path: Path, name: str, given: Any, shape: tuple[int, ...]) -> NDArray[np.float64]:
    try:
        numbers = np.array(given, np.float64)
    except (TypeError, ValueError, OverflowError):
        numbers = np.array(())
    if numbers.shape != shape or not ((numbers >= 0) & (numbers < np.finfo(np.float32).max)).all():
        wanted = f"{' lists of '.join(map(str, shape))} numbers, none negative"
        raise error(f"`{path}` does not give `{name}` {wanted}", hint=AGAIN)
    return numbers


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(256)
