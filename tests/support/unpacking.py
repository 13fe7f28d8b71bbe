"""Reads quantised weights back from a data file."""

import numpy as np

from attnc.lowering.storage import Quantised


def dequantised(folder, storage):
    """Each quantised weight as the data file holds it, unpacked by the operators' documentation."""
    data = (folder / "model.onnx.data").read_bytes()

    def read(blob, bits=8):
        dtype = {"u8": np.uint8, "f16": np.float16, "f32": np.float32}[blob.element]
        flat = np.frombuffer(data, dtype, np.prod(blob.shape), storage.offsets[blob.name])
        flat = np.stack([flat & 15, flat >> 4], -1) if bits == 4 else flat
        return flat.reshape(*blob.shape[:-1], -1).astype(np.float32)

    weights = {}
    for item in (item for item in storage.items if isinstance(item, Quantised)):
        scales = read(item.scales)[..., None]
        zeros = (
            read(item.zeros, item.bits)[:, : scales.shape[1], None]
            if item.zeros
            else 2 ** (item.bits - 1)
        )
        rows = ((read(item.codes, item.bits) - zeros) * scales).reshape(len(scales), -1)
        rows = rows[:, : item.columns]
        if item.column_stats:
            rows = rows * read(item.column_stats[1]) + read(item.column_stats[0])
        if item.spread:
            rows = rows * read(item.spread)
        for part in item.parts:
            own, rows = rows[: part.rows], rows[part.rows :]
            weights[part.weight.name] = np.ascontiguousarray(own.T if part.transposed else own)
    return weights
