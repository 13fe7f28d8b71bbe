"""Reads safetensors files in blocks.

The safetensors library either maps the file, so that memory follows the model's size, or reads a
whole tensor for each block of it. So the format, a JSON header and raw bytes, is read here.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from attnc.diagnostics import AttncError, error
from attnc.textfiles import read_json

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
FLOATS = {"F32": 4, "F16": 2, "BF16": 2}  # bytes in each
BYTES = "U8"
# The other types that are read. NumPy has no 8-bit floats, so those come as their bytes.
_CODES = {
    **dict.fromkeys((BYTES, "F8_E4M3", "F8_E5M2", "F8_E8M0"), np.dtype("u1")),
    **{f"I{8 * size}": np.dtype(f"<i{size}") for size in (1, 4, 8)},
}
BLOCK_ELEMENTS = 1 << 18  # read at a time
STRIP = 32  # blocks that are read at once where rows are scattered
PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
NO_PICKLES = "attnc never loads a pickle, which can run code; convert the checkpoint to safetensors"

_LARGEST_HEADER = 100_000_000  # the format's own limit
FETCH_AGAIN = "download or copy the file again"


@dataclass(frozen=True)
class Entry:
    """A tensor as its file names it. `start` and `end` count from the start of the file."""

    name: str
    file: Path
    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int

    @property
    def sources(self) -> tuple[Entry, ...]:
        """The tensors on disk that its numbers come from."""
        return (self,)

    @property
    def published(self) -> Entry:
        """The checkpoint's tensor, before any adapter changed it."""
        return self

    def rows(self, count: int, first: int, last: int, transposed: bool = False) -> NDArray[Any]:
        """Rows `first` up to `last` of the tensor seen as `count` rows, in its own element type."""
        width = math.prod(self.shape) // count
        if transposed:
            return np.ascontiguousarray(replace(self, shape=(width, count)).columns(first, last).T)
        block = np.empty((last - first, width), self._element)
        with self.file.open("rb", buffering=0) as file:
            self._fill(file, first * width * block.itemsize, block)
        return block

    def columns(self, first: int, last: int) -> NDArray[Any]:
        """Of a matrix on disk."""
        height, count = self.shape
        block = np.empty((height, last - first), self._element)
        with self.file.open("rb", buffering=0) as file:
            for index, line in enumerate([block] if last - first == count else block):
                self._fill(file, (index * count + first) * block.itemsize, line)
        return block

    def whole(self) -> NDArray[Any]:
        return self.rows(1, 0, 1).reshape(self.shape)

    def scattered(self, transposed: bool) -> bool:
        """Whether a few rows cost a read for every column, so that more should be read at once."""
        return transposed

    def slab(self, index: int) -> Entry:
        """One index of the first axis."""
        size = (self.end - self.start) // self.shape[0]
        start = self.start + index * size
        return replace(self, shape=self.shape[1:], start=start, end=start + size)

    @property
    def _element(self) -> np.dtype[Any]:
        return _CODES[self.dtype] if self.dtype in _CODES else float_type(self.dtype)

    def _fill(self, file: BinaryIO, offset: int, block: NDArray[Any]) -> None:
        file.seek(self.start + offset)
        rest = block.reshape(-1).view(np.uint8).data
        while rest:
            if not (count := file.readinto(rest)):  # type: ignore[attr-defined]
                raise error(f"{self.file} became shorter while it was read", hint="compile again")
            rest = rest[count:]


def float_type(name: str) -> np.dtype[Any]:
    if name.upper() != "BF16":
        return np.dtype(f"<f{FLOATS[name.upper()]}")
    import ml_dtypes  # slow to load, and a folder that is up to date does not need it

    bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return bfloat16


def other_format(names: Iterable[str]) -> str | None:
    """What to tell a user whose weights are among these files, in a format that is not read."""
    endings = {Path(name).suffix.lower() for name in names}
    if ".gguf" in endings:
        return "attnc does not read GGUF; compile the checkpoint that it was converted from"
    return None if endings.isdisjoint(PICKLES) else NO_PICKLES


def shard_map(index: Path) -> dict[str, str]:
    """Each tensor's file. The names are checked to stay in the index's folder."""
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict) or not files:
        raise error(f"{index} has no `weight_map` from tensors to files", hint=FETCH_AGAIN)
    for name in files.values():
        if not isinstance(name, str) or not re.fullmatch(r"[^/\\:\0]{1,200}\.safetensors", name):
            raise error(
                f"{index} names the shard `{name}`",
                hint="a shard must be a `.safetensors` file in the checkpoint's own folder",
            )
    return files


def read_entries(folder: Path) -> dict[str, Entry]:
    """Every tensor of the checkpoint. As in transformers, a single file comes before an index."""
    if (folder / SINGLE).exists() or not (folder / INDEX).exists():
        return read_header(_only_file(folder))
    listed = shard_map(folder / INDEX)
    entries: dict[str, Entry] = {}
    for name in sorted(set(listed.values())):
        if not (folder / name).is_file():
            raise error(f"the shard {folder / name} is missing", hint=f"{INDEX} lists it; fetch it")
        for tensor, entry in read_header(folder / name).items():
            if entries.setdefault(tensor, entry) is not entry:
                raise error(
                    f"`{tensor}` is in both {entries[tensor].file} and {entry.file}",
                    hint="the shards come from different saves; fetch them all again",
                )
    for tensor, name in listed.items():
        if tensor not in entries or entries[tensor].file.name != name:
            raise error(
                f"{folder / INDEX} puts `{tensor}` in {name}, which does not hold it",
                hint="the index and the shards come from different saves; fetch them all again",
            )
    return entries


def _only_file(folder: Path) -> Path:
    files = [folder / SINGLE] if (folder / SINGLE).exists() else [*folder.glob("*.safetensors")]
    if len(files) > 1:
        raise error(f"{folder} has several safetensors files and no index", hint=f"add {INDEX}")
    if not files:
        hint = other_format(file.name for file in folder.iterdir())
        hint = hint or f"a checkpoint's folder holds {SINGLE} or {INDEX}"
        raise error(f"{folder} has no safetensors file", hint=hint)
    if not files[0].is_file():
        raise error(f"{files[0]} is not a file, or is a broken link", hint=FETCH_AGAIN)
    return files[0]


def read_header(path: Path) -> dict[str, Entry]:
    size = path.stat().st_size
    with path.open("rb") as file:
        opening = file.read(8)
        length = int.from_bytes(opening, "little")
        if opening == b"version ":
            raise error(f"{path} is a Git LFS pointer, not the weights", hint="run `git lfs pull`")
        if length > _LARGEST_HEADER:
            raise _damaged(path, "it does not start with a header's length")
        if size < 8 + length:
            raise _damaged(path, "it ends inside its header")
        try:
            header = json.loads(file.read(length), object_pairs_hook=_no_repeats)
        except (ValueError, RecursionError):
            header = None
    if not isinstance(header, dict):
        raise _damaged(path, "its header is not a JSON object with each name once")
    header.pop("__metadata__", None)
    entries = {name: _entry(path, name, data, 8 + length) for name, data in header.items()}

    end = 8 + length
    for entry in sorted(entries.values(), key=lambda entry: (entry.start, entry.end)):
        if entry.start != end:
            raise _damaged(path, f"`{entry.name}` does not start where the tensor before it ends")
        end = entry.end
    if size != end:
        verdict = "truncated" if size < end else "too long"
        raise _damaged(path, f"it is {verdict}, with {size:,} bytes where its header needs {end:,}")
    return entries


def _entry(path: Path, name: str, data: object, base: int) -> Entry:
    match data:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [start, end]} if (
            len(shape) <= 64
            and all(type(n) is int and 0 <= n < 1 << 63 for n in (*shape, start, end))
            and start <= end
        ):
            size = _CODES[dtype].itemsize if dtype in _CODES else FLOATS.get(dtype)
            if size and math.prod(shape) * size != end - start:
                raise _damaged(path, f"`{name}` has {end - start:,} bytes for {dtype} {shape}")
            return Entry(name, path, dtype, tuple(shape), base + start, base + end)
    raise _damaged(path, f"`{name}` lacks a valid dtype, shape or offsets")


def _no_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any] | None:
    data = dict(pairs)
    return data if len(data) == len(pairs) else None


def _damaged(path: Path, reason: str) -> AttncError:
    return error(f"{path} is not a whole safetensors file: {reason}", hint=FETCH_AGAIN)
