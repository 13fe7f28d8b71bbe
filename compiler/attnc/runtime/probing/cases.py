"""The small numerical tests behind each capability. A runtime must pass all of a capability's."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np

from attnc.emission.graph import ONNX_TYPE
from attnc.options import DType
from attnc.runtime.probing import contrib, oracle
from attnc.runtime.probing.experts import experts_case
from attnc.runtime.probing.integers import integer_product_cases
from attnc.runtime.probing.models import Array, NodeCase
from attnc.runtime.probing.recurrent import convolution_case, linear_attention_cases

_NUMPY: Mapping[DType, Any] = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
_TOLERANCE: Mapping[DType, float] = {"f32": 2e-4, "f16": 1e-2, "bf16": 5e-2}
_KEYS = 8


class Cases:
    """Makes cases in one dtype, from the same numbers every time."""

    def __init__(self, dtype: DType) -> None:
        self.dtype = dtype
        self.random = np.random.default_rng(0)

    def typed(self, array: Any) -> Array:
        return np.asarray(array).astype(_NUMPY[self.dtype])

    def normal(self, *shape: int, spread: float = 1.0) -> Array:
        return self.typed(self.random.normal(0, spread, shape))

    def case(self, op: str, inputs: list[Any], outputs: list[Any], **fields: Any) -> NodeCase:
        tolerance = _TOLERANCE[self.dtype]
        return NodeCase(op, inputs, outputs, rtol=tolerance, atol=tolerance, **fields)

    def contrib(self, case: NodeCase) -> NodeCase:
        tolerance = _TOLERANCE[self.dtype]
        return replace(case, domain="com.microsoft", rtol=tolerance, atol=tolerance)

    def mask(self, heads: int = 1, keys: int = _KEYS, *, empty_row: bool = False) -> Array:
        visible = self.random.random((2, heads, 3, keys)) < 0.5
        visible[..., 0] = True
        visible[:, :, 1] &= not empty_row
        return visible

    def bias(self, *, empty_row: bool = False) -> Array:
        return self.typed(np.where(self.mask(empty_row=empty_row), self.normal(_KEYS), -np.inf))

    def attention(
        self,
        mask: Array | None = None,
        *,
        nonpad: list[int] | None = None,
        past: int | None = None,
        queries: int = 3,
        kv_heads: int = 2,
        width: int = 8,
        spread: float = 1.0,
        scores: int | None = None,
        **attributes: Any,
    ) -> NodeCase:
        q = self.normal(2, 4, queries, width, spread=spread)
        k, v = (self.normal(2, kv_heads, _KEYS - (past or 0), width, spread=s) for s in (spread, 1))
        old = [None if past is None else self.normal(2, kv_heads, past, width) for _ in "kv"]
        lengths = None if nonpad is None else np.array(nonpad, np.int64)
        right = oracle.attend(q, k, v, mask, old[0], old[1], lengths, attributes=attributes)
        inputs = [q, k, v, mask, *old, lengths]
        outputs = [self.typed(right.result), *(old if past is None else (right.keys, right.values))]
        if scores is not None:
            attributes["qk_matmul_output_mode"] = scores
            outputs.append(self.typed(right.scores[scores]))
        return self.case("Attention", _trim(inputs), _trim(outputs), attributes=attributes)

    def scatter(self, mode: str, starts: list[int]) -> NodeCase:
        buffer, update = self.normal(2, 2, _KEYS, 4), self.normal(2, 2, 3, 4)
        written = buffer.copy()
        for row, start in enumerate(starts):
            written[row][:, (start + np.arange(3)) % _KEYS] = update[row]
        inputs = [buffer, update, np.array(starts, np.int64)]
        given = {"mode": mode, "axis": 2}
        return self.case("TensorScatter", inputs, [written], attributes=given, in_place={0: 0})

    def gqa(
        self, *, bias: bool = False, borrow: bool = False, width: int = 16, **attributes: int
    ) -> NodeCase:
        """A first step of eight tokens, or with `borrow` of none beyond those in the cache."""
        q, k, v = (self.normal(1, heads, _KEYS, width) for heads in (4, 2, 2))
        added = self.normal(1, 1, _KEYS, _KEYS) if bias else None
        rules = {
            "is_causal": attributes.get("causal", 1),
            "left_window_size": attributes.get("local_window_size", 0) - 1,
        }
        right = oracle.attend(q, k, v, added, attributes=rules).result
        slots = attributes["local_window_size"] if "sliding_window_cache" in attributes else _KEYS
        cache = [k, v] if borrow else [self.typed(np.zeros((1, 2, slots, width)))] * 2
        new = [_packed(x)[:, : 0 if borrow else _KEYS] for x in (k, v)]
        lengths = [np.array([_KEYS - 1], np.int32), np.array(_KEYS, np.int32)]
        return self.case(
            "GroupQueryAttention",
            _trim([_packed(q), *new, *cache, *lengths, None, None, None, added]),
            [self.typed(_packed(right)), k[:, :, -slots:], v[:, :, -slots:]],
            attributes={"num_heads": 4, "kv_num_heads": 2, **attributes},
            domain="com.microsoft",
            in_place={} if borrow else {1: 3, 2: 4},
        )

    def gqa_padded(self) -> NodeCase:
        """The step of `gqa` again, with two tokens of padding after its real ones."""
        case = self.gqa()
        given = [_padded(x, 0.0) for x in case.inputs[:5]]
        lengths = case.inputs[5], np.array(_KEYS + 2, np.int32)
        inputs = [*given, *lengths, *[None] * 9, np.array([_KEYS], np.int32)]
        return replace(case, inputs=inputs, outputs=[_padded(x, np.nan) for x in case.outputs])

    def quantised(self, op: str, bits: int) -> NodeCase:
        """Eight rows of two blocks of 32, with the zero point left at its default."""
        levels = self.random.integers(0, 2**bits, (8, 2, 32)).astype(np.uint8)
        scales = self.normal(8, 2, spread=2.0**-bits / 4)
        rows = ((levels - 2.0 ** (bits - 1)) * scales.astype(np.float64)[..., None]).reshape(8, 64)
        packed = levels if bits == 8 else levels[..., ::2] | levels[..., 1::2] << 4
        shared = {"bits": bits, "block_size": 32}
        if op == "MatMulNBits":
            x = self.normal(3, 64)
            inputs, right = [x, packed, scales], x.astype(np.float64) @ rows.T
            attributes, constants = {**shared, "K": 64, "N": 8}, (1, 2)
        else:
            indices = np.array([5, 0, 2], np.int64)
            inputs, right = [packed.reshape(8, -1), indices, scales], rows[indices]
            attributes, constants = shared, (0, 2)
        case = self.case(op, inputs, [self.typed(right)], attributes=attributes)
        return replace(case, domain="com.microsoft", constants=constants)

    def experts(
        self, activation: str, bits: int | None = None, active: int = 2, zero_points: bool = False
    ) -> NodeCase:
        tolerance = max(_TOLERANCE[self.dtype], 0.05 if bits else 0)  # QMoE may round its input
        case = experts_case(self.random, self.typed, activation, bits, active, zero_points)
        return replace(case, rtol=tolerance, atol=tolerance)

    def moving(self) -> list[NodeCase]:
        x, wide = self.normal(2, 3), {"to": ONNX_TYPE["f32"]}
        return [
            self.case("Reshape", [x, np.array([6], np.int64)], [x.ravel()], constants=[1]),
            self.case("Transpose", [x], [x.T]),
            self.case("Cast", [np.arange(3)], [np.arange(3, dtype=np.float32)], attributes=wide),
        ]

    def norm_by_head(self) -> NodeCase:
        x, scale = self.normal(2, 3, 16), self.normal(1, 3, 16)
        wide = x.astype(np.float64)
        normed = wide / np.sqrt(np.mean(wide**2, -1, keepdims=True)) * scale.astype(np.float64)
        attributes = {"axis": -1, "epsilon": 1e-6}
        return self.case(
            "RMSNormalization", [x, scale], [self.typed(normed)], attributes=attributes
        )

    def small(self) -> list[NodeCase]:
        x, n = np.linspace(0, 3, 4, dtype=np.float32), np.arange(4)
        return [
            self.case("Sin", [x], [np.sin(x)]),
            self.case("Cos", [x], [np.cos(x)]),
            self.case("Equal", [n, n % 2], [n < 2]),
            self.case("ReduceMax", [n], [n[-1:]]),
            self.case("ReduceMin", [n], [n[:1]]),
        ]


def _packed(x: Array) -> Array:
    return x.transpose(0, 2, 1, 3).reshape(1, _KEYS, -1)


def _padded(x: Any, fill: float) -> Any:
    return np.concatenate([x, np.full_like(x[..., :2, :], fill)], axis=-2)


def _trim(items: list[Any]) -> list[Any]:
    return _trim(items[:-1]) if items[-1] is None else items


_WINDOW_CACHE: dict[str, Any] = {"local_window_size": 3, "sliding_window_cache": 1}

# A softcap of 2 makes a leak plain. At the usual 50, random inputs pass on the broken releases.
PROBES: Mapping[str, Callable[[Cases], list[NodeCase]]] = {
    "attention": lambda c: [c.attention(c.mask()), c.attention(past=5, is_causal=1)],
    "attention_dtype": lambda c: [c.attention(kv_heads=4, width=64, spread=s) for s in (1, 100)],
    "tensor_scatter": lambda c: [c.scatter("linear", [0, 5]), c.scatter("circular", [6, 23])],
    "nonpad": lambda c: [c.attention(nonpad=[7, 4]), c.attention(c.mask(), nonpad=[7, 4])],
    "causal_nonpad": lambda c: [
        c.attention(nonpad=[7, 4], is_causal=1, queries=queries) for queries in (3, 1)
    ],
    "softcap_mask": lambda c: [
        c.attention(c.bias(), softcap=2.0),
        c.attention(c.mask(), softcap=2.0, past=5, is_causal=1),
        c.attention(c.bias(), softcap=2.0, width=12, kv_heads=4),
    ],
    "masked_row_zero": lambda c: [
        c.attention(c.mask(empty_row=True)),
        c.attention(c.bias(empty_row=True)),
    ],
    "empty_past": lambda c: [c.attention(c.bias(), past=0, kv_heads=4)],
    "head_mask_grouped": lambda c: [c.attention(c.mask(heads=4))],
    "grouped_mask_past": lambda c: [c.attention(c.bias(), past=5)],
    "grouped_unfused": lambda c: [c.attention(width=12)],
    "short_mask": lambda c: [c.attention(c.mask(keys=6), nonpad=[6, 4])],
    "large_head_mixed": lambda c: [
        c.attention(c.bias(), width=512, kv_heads=4),
        replace(c.attention(c.bias(), width=512, kv_heads=4, nonpad=[8, 8]), opset=24),
    ],
    "large_head_unfused": lambda c: [c.attention(width=516, kv_heads=4)],
    "fused_opset_25": lambda c: [replace(c.attention(), opset=25)],
    "window_attributes": lambda c: [c.attention(queries=8, is_causal=1, left_window_size=2)],
    "scores_raw": lambda c: [c.attention(c.bias(), softcap=2.0, scores=0)],
    "scores_capped": lambda c: [c.attention(c.bias(), softcap=2.0, scores=1)],
    "scores_masked": lambda c: [c.attention(c.bias(), softcap=2.0, scores=2)],
    "scores_softmax": lambda c: [c.attention(c.bias(), softcap=2.0, scores=3)],
    "scores_causal_infinite": lambda c: [c.attention(past=5, is_causal=1, scores=2)],
    "device_ops": Cases.moving,
    "device_small_ops": Cases.small,
    "graph_capture": lambda c: [*c.moving(), c.attention(c.bias(), nonpad=[7, 4])],
    "efficient_past": lambda c: [c.attention(c.bias(), past=5)],
    "kernel_log": lambda c: [c.attention()],
    "gqa": lambda c: [c.gqa()],
    "gqa_window": lambda c: [c.gqa(local_window_size=3)],
    "gqa_window_cache": lambda c: [c.gqa(**_WINDOW_CACHE)],
    "gqa_window_cache_bias": lambda c: [c.gqa(bias=True, **_WINDOW_CACHE)],
    "gqa_bias": lambda c: [c.gqa(bias=True)],
    "gqa_bidirectional": lambda c: [c.gqa(causal=0)],
    "gqa_shared_kv": lambda c: [c.gqa(borrow=True)],
    "gqa_padded_steps": lambda c: [c.gqa_padded()],
    "gqa_large_head": lambda c: [c.gqa(width=512)],
    "gqa_read_only": lambda c: [contrib.read_only(c.gqa(borrow=True, bias=True))],
    "gqa_int8": lambda c: [contrib.gqa_int8(c.random, c.typed, c.gqa())],
    "int8_cache": lambda c: contrib.int8_cache(c.scatter("circular", [6, 23])),
    "norm_broadcast": lambda c: [c.norm_by_head()],
    "skip_norm": lambda c: [contrib.skip_norm(c.random, c.typed, c.gqa())],
    "linear_attention": lambda c: linear_attention_cases(),
    "causal_conv": lambda c: [c.contrib(convolution_case(c.normal, c.typed, n)) for n in (1, 5)],
    "matmul_nbits": lambda c: [c.quantised("MatMulNBits", bits) for bits in (4, 8)],
    "integer_product": lambda c: integer_product_cases(c.random),
    "moe": lambda c: [c.experts("swiglu", active=active) for active in (1, 2)],
    "qmoe": lambda c: [
        c.experts("swiglu", bits, active, zero_points)
        for bits, active in ((4, 1), (8, 2))
        for zero_points in (False, True)
    ],
    "qmoe_int8_inputs": lambda c: [
        replace(case, attributes={**case.attributes, "accuracy_level": 4})
        for case in PROBES["qmoe"](c)
    ],
    "moe_activations": lambda c: [c.experts(name) for name in ("geglu", "relu2")],
    "gather_quantized": lambda c: [c.quantised("GatherBlockQuantized", bits) for bits in (4, 8)],
}
