"""Each format, as its own library writes it, against that library's decoding."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from attnc.checkpoints.formats.registry import read_weights

WRITTEN = Path(__file__).with_name("written")
CONFIGS = json.loads((WRITTEN / "configs.json").read_text())


def assert_decodes(folder, config, tensors=None):
    """`layer.weight` must be `decoded`, whole and in pieces that cut through words and blocks."""
    if tensors:
        from safetensors.torch import save_file

        save_file({n: t.contiguous() for n, t in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    entries = read_weights(folder)
    assert entries.keys() == {"layer.weight", "decoded"}
    entry, want = entries["layer.weight"], entries["decoded"].whole().astype(np.float32)
    assert np.array_equal(entry.whole(), want) and want.std() > 0
    assert np.array_equal(entry.rows(len(want), 3, 29), want[3:29])
    assert np.array_equal(entry.rows(want.shape[1], 5, 40, transposed=True), want.T[5:40])


@pytest.mark.parametrize("name", CONFIGS)
def test_recorded(tmp_path, name):
    shutil.copy(WRITTEN / f"{name}.safetensors", tmp_path / "model.safetensors")
    assert_decodes(tmp_path, CONFIGS[name])


@pytest.mark.parametrize(
    ("layout", "weights"),
    [
        ("pack-quantized", {"num_bits": 4, "group_size": 32}),
        ("pack-quantized", {"num_bits": 4, "group_size": 16, "symmetric": False}),
        ("pack-quantized", {"num_bits": 8, "strategy": "channel", "symmetric": False}),
        ("pack-quantized", {"num_bits": 4, "strategy": "tensor", "symmetric": False}),
        ("int-quantized", {"num_bits": 8, "strategy": "channel"}),
        ("int-quantized", {"num_bits": 8, "group_size": 32, "symmetric": False}),
        ("float-quantized", {"type": "float", "strategy": "tensor"}),
        ("float-quantized", {"type": "float", "strategy": "channel"}),
        ("float-quantized", {"type": "float", "strategy": "block", "block_structure": [16, 64]}),
        (
            "nvfp4-pack-quantized",
            {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16},
        ),
    ],
)
def test_compressed_tensors(tmp_path, layout, weights):
    import torch

    from tests.support.quantised import CompressedTensors

    writer = CompressedTensors(layout, **weights)
    parts, decoded = writer.pack(torch.randn(36, 96, generator=torch.manual_seed(0)))
    tensors = {f"layer.{name}": part for name, part in parts.items()}
    assert_decodes(tmp_path, writer.config, tensors | {"decoded": decoded})


def test_act_order_as_older_compressed_tensors_saved_it(tmp_path):
    import torch

    from tests.support.quantised import CompressedTensors

    writer = CompressedTensors("int-quantized", num_bits=8, group_size=32)
    parts, decoded = writer.pack(torch.randn(36, 96, generator=torch.manual_seed(0)))
    order = torch.randperm(96)
    parts |= {"weight": parts["weight"][:, order], "weight_g_idx": (order // 32).int()}
    tensors = {f"layer.{name}": part for name, part in parts.items()}
    assert_decodes(tmp_path, writer.config, tensors | {"decoded": decoded[:, order]})


@pytest.mark.parametrize("scales", ["float", "ue8m0"])
def test_fp8_as_transformers_writes_it(tmp_path, scales):
    import torch

    from tests.support.quantised import BlockFp8

    writer = BlockFp8(scale_fmt=scales)
    parts, decoded = writer.pack(torch.randn(48, 96, generator=torch.manual_seed(0)))
    tensors = {f"layer.{name}": part for name, part in parts.items()}
    assert_decodes(tmp_path, writer.config, tensors | {"decoded": decoded})
