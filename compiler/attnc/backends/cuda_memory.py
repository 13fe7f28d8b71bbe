"""What ORT's CUDA kernels allocate for themselves, beside a node's outputs, as traced."""

from __future__ import annotations

import math
from collections.abc import Iterator

from attnc.backends.cuda_kernels import predict, predict_gqa
from attnc.backends.kernels import EFFICIENT, UNFUSED, XQA, Call
from attnc.backends.memory import Operation, Scratch
from attnc.options import DTYPE_BYTES
from attnc.targets.target import Target

_WIDEST_HEAD_IN_REGISTERS = 128  # beyond it, the memory-efficient kernel sums in an f32 buffer
_MOST_DEQUANTISED = 256 << 20  # bytes
_MOST_TUNED = 8192  # tokens


def scratch(target: Target, operation: Operation) -> Scratch:
    op, attributes, inputs, _ = operation
    assert inputs[0]
    if op == "MatMulNBits" and math.prod(inputs[0].shape[:-1]) > 1:
        symmetric = not any(inputs[3:])
        tiled = attributes["block_size"] == 32 and attributes["N"] * attributes["bits"] % 256 == 0
        if symmetric and tiled and target.supports("weight_only_gemm"):
            return Scratch()
        whole = int(attributes["N"] * attributes["K"]) * DTYPE_BYTES[target.dtype]
        return Scratch([min(whole, _MOST_DEQUANTISED)])
    if op in ("MoE", "QMoE"):
        return _experts(target, operation)
    attends = op in ("Attention", "GroupQueryAttention")
    return Scratch([*_attention(target, operation)] if attends else ())


def _experts(target: Target, operation: Operation) -> Scratch:
    """The first step of each length also tunes the kernel, on a copy of the first projection."""
    op, attributes, (x, _, up, scales, *_), _ = operation
    assert x and up
    number, bits = DTYPE_BYTES[target.dtype], attributes.get("expert_weight_bits")
    tokens, hidden = x.shape
    weights = math.prod(up.shape) * (1 if bits else number)
    first = weights * 8 // (bits or 8 * number) // (up.shape[0] * hidden)
    inner = first // 2 if attributes.get("swiglu_fusion") else first
    each = attributes["k"] * (max(hidden, first) + hidden + inner) * number
    tuning = weights + min(tokens, _MOST_TUNED) * each
    if op == "QMoE" and scales:
        tuning += 3 * math.prod(scales.shape) * number
    integers = bits == 4 and "quant_type" not in attributes
    if integers and attributes.get("activation_type") == "swiglu":
        each += attributes["k"] * first * 8  # two partial sums in f32
    return Scratch([int(tokens * each)], int(tuning))


def _attention(target: Target, operation: Operation) -> Iterator[int]:
    op, attributes, inputs, outputs = operation
    number = DTYPE_BYTES[target.dtype]
    padded = [*inputs, *[None] * 11]  # for the optional ones
    query, key, rest = padded[0], padded[1], padded[3:]
    assert query
    if op == "Attention":
        assert key
        mask, past, _, nonpad = rest[:4]
        flat = len(query.shape) == 3
        heads = attributes["q_num_heads"] if flat else query.shape[1]
        kv_heads = attributes["kv_num_heads"] if flat else key.shape[1]
        width = query.shape[-1] // (heads if flat else 1)
        keys = key.shape[-2] + (past.shape[2] if past else 0)
    else:
        past, mask, nonpad = rest[0], rest[7], None
        assert past
        heads, (_, kv_heads, keys, width) = attributes["num_heads"], past.shape

    rows, queries = query.shape[0], query.shape[-2]
    call = Call(
        heads=heads,
        kv_heads=kv_heads,
        head_dim=width,
        single_query=queries == 1,
        mask=mask is not None,
        nonpad=nonpad is not None,
        past=past is not None,
        aligned=keys % 4 == 0,
        softcap="softcap" in attributes,
        scores=outputs > 3 and op == "Attention",
    )
    kernel = (predict if op == "Attention" else predict_gqa)(target, call).kernel
    result = rows * heads * queries * width
    if op == "GroupQueryAttention":
        if attributes.get("do_rotary") or key is None:
            yield result * number  # the queries, rotated or unpacked
        if past and past.element != target.dtype and kernel != XQA:
            yield 2 * math.prod(past.shape) * number  # an int8 cache, dequantised
        if attributes.get("sliding_window_cache"):
            keys += queries
            yield from [rows * kv_heads * keys * width * number] * 2
    elif (len(query.shape) == 3) == (kernel == UNFUSED):
        yield from [result * number] * 2  # the queries and the result, in the kernel's own layout
    if mask and mask.element == "bool":
        yield math.prod(mask.shape) * number
    if kernel == UNFUSED:
        yield rows * heads * queries * keys * (4 + number)  # the scores and their softmax
    elif kernel == EFFICIENT:
        yield from [rows * heads * keys * width * number] * 2 * (heads != kv_heads)
        yield 4 * result * (width > _WIDEST_HEAD_IN_REGISTERS)
