"""What ORT's CUDA kernels allocate for themselves, beside a node's outputs, as traced."""

from __future__ import annotations

import math

from attnc.backends.cuda_kernels import predict, predict_gqa
from attnc.backends.kernels import EFFICIENT, UNFUSED, XQA, Call
from attnc.backends.memory import Operation
from attnc.options import DTYPE_BYTES
from attnc.targets.target import Target

_WIDEST_HEAD_IN_REGISTERS = 128  # beyond it, the memory-efficient kernel sums in an f32 buffer
_MOST_DEQUANTISED = 256 << 20  # bytes
_MOST_TUNED = 8192  # tokens


def scratch(target: Target, operation: Operation) -> int:
    op, attributes, inputs, _ = operation
    assert inputs[0]
    if op == "MatMulNBits" and math.prod(inputs[0].shape[:-1]) > 1:
        symmetric = not any(inputs[3:])
        tiled = attributes["block_size"] == 32 and attributes["N"] * attributes["bits"] % 256 == 0
        if symmetric and tiled and target.supports("weight_only_gemm"):
            return 0
        whole = int(attributes["N"] * attributes["K"]) * DTYPE_BYTES[target.dtype]
        return min(whole, _MOST_DEQUANTISED)
    if op in ("MoE", "QMoE"):
        return _experts(target, operation)
    return _attention(target, operation) if op in ("Attention", "GroupQueryAttention") else 0


def _experts(target: Target, operation: Operation) -> int:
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
    if bits == 4 and attributes.get("activation_type") == "swiglu":
        each += attributes["k"] * first * 8  # two partial sums in f32
    return int(max(tuning, tokens * each))


def _attention(target: Target, operation: Operation) -> int:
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
    result, total = rows * heads * queries * width, 0
    if op == "GroupQueryAttention":
        total += result * number  # the rotated queries
        if past and past.element != target.dtype and kernel != XQA:
            total += 2 * math.prod(past.shape) * number  # an int8 cache, dequantised
        if attributes.get("sliding_window_cache"):
            keys += queries
            total += 2 * rows * kv_heads * keys * width * number
    elif (len(query.shape) == 3) == (kernel == UNFUSED):
        total += 2 * result * number  # the queries and the result, in the kernel's own layout
    if mask and mask.element == "bool":
        total += math.prod(mask.shape) * number
    if kernel == UNFUSED:
        total += rows * heads * queries * keys * (4 + number)  # the scores and their softmax
    elif kernel == EFFICIENT:
        total += 4 * result if width > _WIDEST_HEAD_IN_REGISTERS else 0
        total += 2 * rows * heads * keys * width * number if heads != kv_heads else 0
    return int(total)
