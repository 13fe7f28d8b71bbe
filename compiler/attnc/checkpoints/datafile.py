"""Streams a checkpoint into the data file, one block of rows at a time."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnc.checkpoints.quantise import quantise
from attnc.checkpoints.shards import FLOATS
from attnc.checkpoints.tensors import Tensors
from attnc.diagnostics import error
from attnc.meaning.program import Weight
from attnc.planning.storage import Dense, Quantised, Storage, Stored

_Pieces = tuple[NDArray[Any], ...]
# More threads would only queue for the interpreter's lock.
_THREADS = 4


def write_data(
    path: Path, tensors: Tensors, storage: Storage, advance: Callable[[int], None]
) -> None:
    """Write a new file. `advance` is told the size of each piece."""
    with path.open("xb") as file, ThreadPoolExecutor(_THREADS) as pool:
        ends = dict(storage.offsets)
        for item, pieces in _encoded(tensors, storage, pool):
            for blob, piece in zip(item.blobs, pieces, strict=True):
                file.seek(ends[blob.name])
                file.write(np.ascontiguousarray(piece).view(np.uint8).data)
                ends[blob.name] += piece.nbytes
                advance(piece.nbytes)


def _encoded(
    tensors: Tensors, storage: Storage, pool: Executor
) -> Iterator[tuple[Stored, _Pieces]]:
    """Each block's pieces in order, with a bounded number of blocks in memory."""
    pending: deque[tuple[Stored, Future[_Pieces]]] = deque()
    for item in storage.items:
        gains = _gains(item, tensors) if isinstance(item, Quantised) else None
        for part in item.parts:
            for block in tensors.blocks(part):
                pending.append((item, pool.submit(_encode, item, part.weight, block, gains)))
                if len(pending) > _THREADS:
                    oldest, future = pending.popleft()
                    yield oldest, future.result()
    yield from ((item, future.result()) for item, future in pending)


def _encode(
    item: Stored, weight: Weight | None, block: NDArray[Any], gains: NDArray[np.float32] | None
) -> _Pieces:
    """What a block of rows adds to each of the item's blobs."""
    if weight and not _finite(block):
        raise error(
            f"`{weight.name}` holds NaN or infinity",
            weight.origin,
            "the checkpoint is damaged; download or save it again",
        )
    with np.errstate(over="ignore", invalid="ignore"):
        if isinstance(item, Dense):
            values = block.astype(np.float32) + np.float32(item.offset) if item.offset else block
            floats = values.astype(FLOATS[item.blob.element.upper()], copy=False)
            pieces: _Pieces = (floats,)
        else:
            values = block.astype(np.float32, copy=False)
            scale_type = FLOATS[item.scales.element.upper()]
            pieces = quantise(values, item.bits, item.block, scale_type, gains)
            floats = pieces[1]
    if weight and floats.itemsize == 2 and floats is not block and not _finite(floats):
        raise _overflow(weight, item, float(np.abs(values.astype(np.float32)).max()))
    return pieces


def _finite(block: NDArray[Any]) -> bool:
    """By the exponent's bits, which is many times faster than `isfinite` on 16-bit floats."""
    integers = np.dtype(f"u{block.itemsize}")
    infinity = np.array(np.inf, block.dtype).view(integers)
    return bool((block.view(integers) & infinity).max() != infinity)


def _gains(item: Quantised, tensors: Tensors) -> NDArray[np.float32] | None:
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
