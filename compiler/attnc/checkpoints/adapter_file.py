"""Writes ONNX Runtime's `.onnx_adapter` format, a FlatBuffer of named tensors."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import flatbuffers
import numpy as np
from numpy.typing import NDArray

from attnc.checkpoints.merging import factor_rows
from attnc.checkpoints.peft import Factors
from attnc.checkpoints.shards import float_type
from attnc.diagnostics import error
from attnc.ir.adapters import low_rank_of
from attnc.ir.program import Program
from attnc.options import DType

_FORMAT_VERSION = 1
_DATA_TYPES = {"float32": 1, "float16": 10, "bfloat16": 16}
_LARGEST = 2**31 - 2**24  # FlatBuffers' limit, less room for the names


def adapter_file(
    factors: Mapping[str, Factors], program: Program, dtype: DType, marker: str | None = None
) -> bytes:
    """The inputs of each `LowRank` that the adapter changes, with its scale inside B."""
    in_f32 = {tensor.op for tensor in program.tensors if tensor.in_f32}
    parameters: dict[str, NDArray[Any]] = {marker: np.ones(1, np.float32)} if marker else {}
    for weight, own in factors.items():
        op = low_rank_of(weight)
        element = "f32" if op in in_f32 else dtype
        pair = factor_rows(own.a, True), factor_rows(own.b, False).T * own.scale
        for name, values in zip(op.factors, pair, strict=True):
            with np.errstate(over="ignore"):
                parameters[name] = values.astype(np.float32).astype(float_type(element), order="C")
            if not np.isfinite(parameters[name]).all():
                message = (
                    f"`{name}` holds {np.abs(values).max():g}, which is too large for {element}"
                )
                raise error(message, hint="use `--dtype bf16` or `f32`")
    if (size := sum(array.nbytes for array in parameters.values())) > _LARGEST:
        raise error("an adapter's file holds at most 2 GiB", hint="merge it with `--adapter`")
    return _flatbuffer(parameters.items(), size)


def _flatbuffer(parameters: Iterable[tuple[str, NDArray[Any]]], size: int) -> bytes:
    """Fields are numbered as in ORT's `adapter_schema.fbs`."""
    builder, tables = flatbuffers.Builder(size + 2**20), []
    for name, array in parameters:
        label = builder.CreateString(name)
        dims = builder.CreateNumpyVector(np.array(array.shape, np.int64))
        builder.Prep(8, array.nbytes)
        data = builder.CreateByteVector(array.tobytes())
        builder.StartObject(4)
        builder.PrependUOffsetTRelativeSlot(0, label, 0)
        builder.PrependUOffsetTRelativeSlot(1, dims, 0)
        builder.PrependInt32Slot(2, _DATA_TYPES[array.dtype.name], 0)
        builder.PrependUOffsetTRelativeSlot(3, data, 0)
        tables.append(builder.EndObject())
    builder.StartVector(4, len(tables), 4)
    for table in reversed(tables):
        builder.PrependUOffsetTRelative(table)
    listed = builder.EndVector()
    builder.StartObject(4)
    builder.PrependInt32Slot(0, _FORMAT_VERSION, 0)
    builder.PrependUOffsetTRelativeSlot(3, listed, 0)
    builder.Finish(builder.EndObject(), file_identifier=b"TORT")
    return bytes(builder.Output())
