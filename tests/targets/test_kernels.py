from dataclasses import replace

import pytest

from attnc.backends.cuda_kernels import predict_gqa
from attnc.backends.kernels import Call
from attnc.backends.registry import BACKENDS
from attnc.targets.target import bare_release

MASKLESS = Call(16, 4, 128, False, False, True, False, True, False, False)


def cuda(ort, dtype="f16"):
    return replace(bare_release("cuda", ort)[0], dtype=dtype)


@pytest.mark.parametrize(
    "target, changes, kernel, reason",
    [
        (cuda("1.28"), {}, "Flash", "no mask"),
        (cuda("1.28"), {"single_query": True}, "Flash", "no mask"),
        (cuda("1.29"), {"single_query": True}, "Flash", "no mask"),
        (cuda("1.29"), {"single_query": True, "softcap": True}, "Flash", "no mask"),
        (cuda("1.29"), {"single_query": True, "past": True, "nonpad": False}, "Flash", "no mask"),
        (cuda("1.32", "bf16"), {"head_dim": 256}, "Flash", "bf16"),
        (cuda("1.32"), {"head_dim": 512}, "memory-efficient", "head_dim is 512"),
        (cuda("1.32"), {"head_dim": 100}, "unfused", "multiple of 8"),
        (cuda("1.32"), {"mask": True}, "memory-efficient", "given a mask"),
        (cuda("1.32"), {"mask": True, "aligned": False}, "unfused", "not aligned"),
        (cuda("1.32"), {"aligned": False}, "Flash", "no mask"),
        (cuda("1.32"), {"scores": True}, "unfused", "scores"),
        (cuda("1.32", "f32"), {}, "unfused", "f32 and heads share keys"),
        (cuda("1.32", "f32"), {"heads": 4}, "memory-efficient", "the dtype is f32"),
        (cuda("1.26"), {"mask": True, "past": True}, "unfused", "with a past"),
        (cuda("1.27"), {"mask": True, "past": True}, "memory-efficient", "a mask"),
        (bare_release("cpu", "1.32")[0], {}, "cpu", "one kernel"),
    ],
)
def test_attention(target, changes, kernel, reason):
    found = BACKENDS[target.provider].predict(target, replace(MASKLESS, **changes))
    assert found.kernel == kernel and reason in found.reason


@pytest.mark.parametrize(
    "ort, changes, kernel",
    [
        ("1.32", {}, "Flash"),
        ("1.32", {"mask": True}, "unfused"),
        ("1.32", {"single_query": True}, "XQA"),
        ("1.32", {"single_query": True, "heads": 12}, "Flash"),
        ("1.32", {"single_query": True, "head_dim": 512}, "XQA"),
        ("1.30", {"single_query": True, "head_dim": 512}, "memory-efficient"),
    ],
)
def test_group_query_attention(ort, changes, kernel):
    assert predict_gqa(cuda(ort), replace(MASKLESS, **changes)).kernel == kernel
