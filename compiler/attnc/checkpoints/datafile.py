"""Streams a checkpoint into the data file, one block of rows at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnc.checkpoints.quantise import quantise
from attnc.checkpoints.shards import FLOATS
from attnc.checkpoints.tensors import Tensors
from attnc.diagnostics import error
from attnc.meaning.program import Weight
from attnc.planning.storage import Dense, Part, Quantised, Storage, Stored


def write_data(
    path: Path, tensors: Tensors, storage: Storage, advance: Callable[[int], None]
) -> None:
    """Write a new file. `advance` is told the size of each piece."""
    with path.open("xb") as file:
        for item in storage.items:
            ends = [storage.offsets[blob.name] for blob in item.blobs]
            for part in item.parts:
                for pieces in _encoded(item, part, tensors):
                    for index, piece in enumerate(pieces):
                        file.seek(ends[index])
                        file.write(np.ascontiguousarray(piece).view(np.uint8).data)
                        ends[index] += piece.nbytes
                        advance(piece.nbytes)


def _encoded(item: Stored, part: Part, tensors: Tensors) -> Iterator[tuple[NDArray[Any], ...]]:
    """For each block of the part, what it adds to each of the item's blobs."""
    importance = _importance(item, tensors) if isinstance(item, Quantised) else None
    for block in tensors.blocks(part):
        if part.weight and not _finite(block):
            raise error(
                f"`{part.weight.name}` holds NaN or infinity",
                part.weight.origin,
                "the checkpoint is damaged; download or save it again",
            )
        with np.errstate(over="ignore"):
            if isinstance(item, Dense):
                values = (
                    block.astype(np.float32) + np.float32(item.offset) if item.offset else block
                )
                floats = values.astype(FLOATS[item.blob.element.upper()], copy=False)
                pieces: tuple[NDArray[Any], ...] = (floats,)
            else:
                scale_type = FLOATS[item.scales.element.upper()]
                values = block.astype(np.float32, copy=False)
                pieces = quantise(values, item.bits, item.block, scale_type, importance)
                floats = pieces[1]
        if part.weight and floats.itemsize == 2 and floats is not block and not _finite(floats):
            raise _overflow(part.weight, item, float(np.abs(values.astype(np.float32)).max()))
        yield pieces


def _finite(block: NDArray[Any]) -> bool:
    """By the exponent's bits, which is many times faster than `isfinite` on 16-bit floats."""
    integers = np.dtype(f"u{block.itemsize}")
    infinity = np.array(np.inf, block.dtype).view(integers)
    return bool((block.view(integers) & infinity).max() != infinity)


def _importance(item: Quantised, tensors: Tensors) -> NDArray[np.float32] | None:
    """How large each input is expected to be, from the weights of the norm that made it."""
    if not item.norm or not item.norm.weight:
        return None
    gains = tensors.read(item.norm.weight).ravel() + np.float32(item.norm.offset)
    return np.resize(np.abs(gains), item.columns)


def _overflow(weight: Weight, item: Stored, largest: float) -> Exception:
    if isinstance(item, Dense):
        what, hint = (
            str(item.blob.element),
            "use `--dtype bf16` or `f32`, or put its use in `in_f32`",
        )
    else:
        what, hint = f"int{item.bits} scales", "give it `none` in the target's `quant_overrides`"
    return error(f"`{weight.name}` holds {largest:g}, too large for {what}", weight.origin, hint)
