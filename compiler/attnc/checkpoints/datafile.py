"""Streams a checkpoint into the data file, one block of rows at a time."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnc.checkpoints.formats import mxfp4
from attnc.checkpoints.formats.integers import FIELDS
from attnc.checkpoints.hashing import following
from attnc.checkpoints.integer_rows import integer_rows, row_scales
from attnc.checkpoints.quantise import (
    Floats,
    Packed,
    column_statistics,
    equalising_spread,
    quantise,
    quantise_with_residue,
)
from attnc.checkpoints.shards import float_type
from attnc.checkpoints.tensors import Tensors
from attnc.diagnostics import AttncError, error
from attnc.lowering.fp4_experts import Fp4
from attnc.lowering.storage import Blob, Dense, IntegerRows, Part, Quantised, Storage

# What to append to which blobs.
_Pieces = dict[Blob, NDArray[Any]]
# More threads would only queue for the interpreter's lock.
_THREADS = min(os.cpu_count() or 1, 4)


def write_data(
    path: Path, tensors: Tensors, storage: Storage, advance: Callable[[int], None]
) -> str:
    """Write a new file, and give its SHA-256. `advance` is told the size of each piece."""
    ends = dict(storage.offsets)
    unfinished = deque(blob for item in storage.items for blob in item.blobs)
    with path.open("xb") as file, following(path) as digest, ThreadPoolExecutor(_THREADS) as pool:
        for pieces in _transposed(_in_order(_jobs(tensors, storage), pool)):
            for blob, piece in pieces.items():
                file.seek(ends[blob.name])
                file.write(np.ascontiguousarray(piece).view(np.uint8).data)
                ends[blob.name] += piece.nbytes
                advance(piece.nbytes)
            file.flush()
            while unfinished:
                first = unfinished[0]
                digest.final_up_to(ends[first.name])
                if ends[first.name] < storage.offsets[first.name] + first.bytes:
                    break
                unfinished.popleft()
        return digest.hexdigest(storage.bytes)


def _in_order(jobs: Iterator[Callable[[], _Pieces]], pool: Executor) -> Iterator[_Pieces]:
    """Unlike `pool.map`, this holds only a few jobs, and so only a few blocks, at a time."""
    pending: deque[Future[_Pieces]] = deque()
    for job in jobs:
        pending.append(pool.submit(job))
        if len(pending) > _THREADS:
            yield pending.popleft().result()
    yield from (future.result() for future in pending)


def _transposed(all_pieces: Iterator[_Pieces]) -> Iterator[_Pieces]:
    """The rows of an int8 blob become its columns, so it is written only when it is whole."""
    whole, filled = np.empty((0, 0), np.int8), 0
    for pieces in all_pieces:
        for blob in [blob for blob in pieces if blob.element == "int8"]:
            if filled == whole.shape[1]:
                whole, filled = np.empty(blob.shape, np.int8), 0
            rows = pieces.pop(blob)
            whole[:, filled : (filled := filled + len(rows))] = rows.T
            if filled == whole.shape[1]:
                pieces[blob] = whole
        yield pieces


def _jobs(tensors: Tensors, storage: Storage) -> Iterator[Callable[[], _Pieces]]:
    for item in storage.items:
        if isinstance(item, Quantised) and item.kept:
            yield from _kept_jobs(tensors, item)
            continue
        if isinstance(item, Fp4):
            yield from _fp4_jobs(tensors, item)
            continue
        encode: Callable[[Part, NDArray[Any]], _Pieces]
        if isinstance(item, Dense):
            encode = partial(_dense, item)
        elif isinstance(item, IntegerRows):
            encode = partial(_integer, item)
        elif item.exact:
            encode = partial(_exact, item)
        else:
            centre, spread, gains = None, None, _gains(item, tensors)
            blocks = (block for part in item.parts for block in _finite_blocks(tensors, part))
            if item.column_stats:
                centre, spread = column_statistics(blocks)
                yield dict(zip(item.column_stats, (centre, spread), strict=True)).copy
            elif item.spread:
                spread = equalising_spread(blocks, np.array(item.mean_squares))
                yield {item.spread: spread}.copy
            if gains is not None and spread is not None:
                gains = gains * spread
            encode = partial(_quantised, item, centre, spread, gains)
        for part in item.parts:
            yield from (partial(encode, part, block) for block in _finite_blocks(tensors, part))


def _kept_jobs(tensors: Tensors, item: Quantised) -> Iterator[Callable[[], _Pieces]]:
    if item.order:
        yield {item.order: np.array([*tensors.orders(item.parts[0])], "<i4")}.copy
    for part in item.parts:
        fields = (tensors.integers(part, field, item.block) for field in FIELDS)
        yield from (partial(_kept, item, part, Packed(*of)) for of in zip(*fields, strict=True))


def _kept(item: Quantised, part: Part, packed: Packed) -> _Pieces:
    _require_finite(part, packed.scales)
    with np.errstate(over="ignore"):
        scales = packed.scales.astype(float_type(item.scales.element))
    if not _finite(scales):
        raise _overflow(part, packed.scales, item.scales.element, "use `--dtype bf16` or `f32`")
    return _pieces(item, packed._replace(scales=scales))


def _finite_blocks(tensors: Tensors, part: Part) -> Iterator[NDArray[Any]]:
    for block in tensors.blocks(part):
        if part.weight and not part.weight.shape and np.isinf(block.astype(np.float32)).all():
            yield block.astype(np.float32)  # a bound that is switched off
            continue
        _require_finite(part, block)
        yield block


def _require_finite(part: Part, block: NDArray[Any]) -> None:
    if part.weight and not _finite(block):
        raise error(
            f"`{part.weight.name}` holds NaN or infinity",
            part.weight.origin,
            "the checkpoint is damaged; download or save it again",
        )


def _dense(item: Dense, part: Part, block: NDArray[Any]) -> _Pieces:
    if item.offset:
        block = block.astype(np.float32) + np.float32(item.offset)
    with np.errstate(over="ignore"):
        stored = block.astype(float_type(item.blob.element), copy=False)
    if stored.itemsize == 2 and stored is not block and not _finite(stored) and _finite(block):
        hint = "use `--dtype bf16` or `f32`, or put its use in an `in_f32` region"
        raise _overflow(part, block, item.blob.element, hint)
    return {item.blob: stored}


def _quantised(
    item: Quantised,
    centre: Floats | None,
    spread: Floats | None,
    gains: Floats | None,
    part: Part,
    block: NDArray[Any],
) -> _Pieces:
    rows, scale_type = block.astype(np.float32), float_type(item.scales.element)
    with np.errstate(over="ignore", invalid="ignore"):
        if centre is not None:
            rows -= centre
        if spread is not None:
            rows /= spread
        if item.residue:
            packed, residue = quantise_with_residue(rows, item.block, scale_type, gains)
        else:
            kind = {"symmetric": not item.zeros, "measured": bool(item.mean_squares)}
            packed = quantise(rows, item.bits, item.block, scale_type, gains, **kind)
    if not _finite(packed.scales):
        hint = "give it `none` in the target's `quant_overrides`"
        raise _overflow(part, block, f"int{item.bits} with {item.scales.element} scales", hint)
    return _pieces(item, packed) | (_pieces(item.residue, residue) if item.residue else {})


def _pieces(item: Quantised, packed: Packed) -> _Pieces:
    pieces: _Pieces = {item.codes: packed.codes, item.scales: packed.scales}
    if item.zeros:
        pieces[item.zeros] = packed.zeros
    if item.row_scales:
        pieces[item.row_scales] = row_scales(packed, item.bits, item.run)
    return pieces


def _integer(item: IntegerRows, _: Part, block: NDArray[Any]) -> _Pieces:
    return dict(zip(item.blobs, integer_rows(block.astype(np.float32), item.run), strict=True))


def _exact(item: Quantised, part: Part, block: NDArray[Any]) -> _Pieces:
    if not (packed := mxfp4.as_bytes(block.astype(np.float32, copy=False))):
        raise _not_mxfp4(part)
    with np.errstate(over="ignore"):
        scales = packed[1].astype(float_type(item.scales.element))
    if not _finite(scales):
        raise _overflow(part, block, item.scales.element, "use `--dtype bf16` or `f32`")
    return {item.codes: packed[0], item.scales: scales}


def _fp4_jobs(tensors: Tensors, item: Fp4) -> Iterator[Callable[[], _Pieces]]:
    """One for each expert, whose rows become columns. No block has rows of two experts."""
    (part,), blocks = item.parts, []
    for block in _finite_blocks(tensors, part):
        blocks.append(block)
        if sum(map(len, blocks)) == item.outputs:
            yield partial(_fp4, item, part, blocks)
            blocks = []


def _fp4(item: Fp4, part: Part, blocks: list[NDArray[Any]]) -> _Pieces:
    encoded = [mxfp4.encode(block.astype(np.float32, copy=False)) for block in blocks]
    if None in encoded:
        raise _not_mxfp4(part)
    codes, exponents = map(np.concatenate, zip(*filter(None, encoded), strict=True))
    return {item.codes: (codes[::2] | codes[1::2] << 4).T, item.scales: exponents}


def _not_mxfp4(part: Part) -> AttncError:
    assert part.weight
    message = f"the spec says that `{part.weight.name}` is MXFP4, but it holds other values"
    return error(message, part.weight.origin, "write `mxfp4 = false`")


def _finite(block: NDArray[Any]) -> bool:
    """By the exponent's bits, which is many times faster than `isfinite` on 16-bit floats."""
    integers = np.dtype(f"u{block.itemsize}")
    infinity = np.array(np.inf, block.dtype).view(integers)
    return bool((block.view(integers) & infinity).max() != infinity)


def _gains(item: Quantised, tensors: Tensors) -> Floats | None:
    """How large each input is expected to be: as measured, or by the norm that made it."""
    if item.mean_squares:
        return np.sqrt(np.array(item.mean_squares, np.float32))
    if not item.norm or not item.norm.weight:
        return None
    gains = tensors.read(item.norm.weight).ravel() + np.float32(item.norm.offset)
    return np.resize(np.abs(gains), item.columns)


def _overflow(part: Part, block: NDArray[Any], stored_as: str, hint: str) -> AttncError:
    assert part.weight
    largest = np.abs(block.astype(np.float32)).max()
    message = f"`{part.weight.name}` holds {largest:g}, which is too large for {stored_as}"
    return error(message, part.weight.origin, hint)
