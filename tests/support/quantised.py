"""Quantised twins of the tiny checkpoints.

A writer's `pack` gives a matrix's tensors, and the floats that they stand for. GPTQ and AWQ are
packed here, since only their libraries' recorded files are at hand.
"""

import json
import re
import shutil
import zlib
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file

from tests.support.tiny import Tiny

LAYERS = r"\.(layers|h)\.\d+\..*(_proj|_mqa|\.w\d|\.c_\w+)\.weight$"


class CompressedTensors:
    """By that library."""

    def __init__(self, layout="pack-quantized", **weights):
        from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme

        self.layout, self.scheme = layout, QuantizationScheme(targets=["Linear"], weights=weights)
        config = QuantizationConfig(config_groups={"group_0": self.scheme}, format=layout)
        self.config = json.loads(config.model_dump_json())

    def pack(self, weight, seed=0):
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.quantization import dequantize, utils

        args, state = self.scheme.weights, {"weight": weight}
        height, width = args.block_structure or (1, args.group_size or weight.shape[1])
        height = len(weight) if args.strategy == "tensor" else height
        high, low = (
            sign * torch.max_pool2d(sign * weight[None], (height, width), ceil_mode=True)[0]
            for sign in (1, -1)
        )
        overall = None
        if args.strategy == "tensor_group":
            overall = state["weight_global_scale"] = utils.generate_gparam(low.min(), high.max())
        scale, zero = utils.calculate_qparams(low, high, args, global_scale=overall)
        if args.strategy == "tensor":
            scale, zero = scale[0], zero[0]
        compressor = BaseCompressor.get_value_from_registry(self.layout)
        parts = compressor.compress(
            state | {"weight_scale": scale, "weight_zero_point": zero}, self.scheme
        )
        if overall is None:
            return parts, compressor.decompress(parts, self.scheme)["weight"]
        # Its own `decompress` takes these steps in bf16.
        from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8

        values = unpack_fp4_from_uint8(parts["weight_packed"], *weight.shape).float()
        scale = parts["weight_scale"].float()
        return parts, dequantize(values, scale, args=args, global_scale=overall)


class BlockFp8:
    """By transformers."""

    def __init__(self, **settings):
        self.config = {"quant_method": "fp8", "weight_block_size": [16, 32], "scale_fmt": "float"}
        self.config |= settings

    def pack(self, weight, seed=0):
        from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

        owner = SimpleNamespace(quantization_config=SimpleNamespace(**self.config))
        parts = Fp8Quantize(owner).convert({"weight": weight})
        if len(parts) == 1:
            return parts, weight
        return parts, Fp8Dequantize(owner)._dequantize_one(*parts.values(), torch.float32)


@dataclass
class Gptq:
    bits: int = 4
    group: int = 32
    symmetric: bool = True
    act_order: bool = False

    @property
    def config(self):
        config = {"quant_method": "gptq", "bits": self.bits, "group_size": self.group}
        return config | {"sym": self.symmetric, "desc_act": self.act_order}

    def pack(self, weight, seed=0):
        random, columns = torch.Generator().manual_seed(seed), weight.shape[1]
        groups = torch.arange(columns) // (self.group if self.group > 0 else columns)
        groups = groups[torch.randperm(columns, generator=random)] if self.act_order else groups
        middle = 2 ** (self.bits - 1)
        largest = [weight[:, groups == each].abs().amax(1) for each in groups.unique()]
        scales = (torch.stack(largest, 1) / (middle - 1)).half()
        zeros = middle + torch.randint(-2, 2, scales.shape, generator=random) * (not self.symmetric)
        codes = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, 2 * middle - 1)
        decoded = (codes - zeros[:, groups]) * scales[:, groups].float()
        return self.parts(codes.long(), zeros, groups) | {"scales": scales.T}, decoded

    def parts(self, codes, zeros, groups):
        packed = {"qweight": self.words(codes).T, "qzeros": self.words(zeros.T - 1)}
        return packed | {"g_idx": groups.int()}

    def words(self, codes, order=slice(None)):
        shifts = torch.arange(0, 32, self.bits)
        return (codes.unflatten(1, (-1, len(shifts)))[..., order] << shifts).sum(-1).int()


@dataclass
class Awq(Gptq):
    symmetric: bool = False

    @property
    def config(self):
        return {"quant_method": "awq", "bits": self.bits, "group_size": self.group}

    def parts(self, codes, zeros, groups):
        order = [0, 2, 4, 6, 1, 3, 5, 7] if self.bits == 4 else [0, 2, 1, 3]
        return {"qweight": self.words(codes.T, order), "qzeros": self.words(zeros.T, order)}


def quantised(model, folder, writer, pattern=LAYERS):
    """The model with those matrices packed, and a twin that holds them as decoded floats.

    Linears that share an input get one seed, as they get one act-order from GPTQ.
    """
    packed, twin = (shutil.copytree(model.folder, folder / name) for name in ("packed", "twin"))
    tensors, floats = {}, load_file(twin / "model.safetensors")
    for name, weight in floats.items():
        if not re.search(pattern, name):
            tensors[name] = weight
            continue
        turned = ".c_" in name and isinstance(writer, Gptq)
        seed = zlib.crc32(re.sub(r"\.([qkv]_proj|gate_proj|up_proj|w[13])", "", name).encode())
        parts, decoded = writer.pack(weight.T if turned else weight, seed)
        floats[name] = (decoded.T if turned else decoded).contiguous()
        tensors |= {name.removesuffix("weight") + n: t.contiguous() for n, t in parts.items()}
    save_file(tensors, packed / "model.safetensors", {"format": "pt"})
    save_file(floats, twin / "model.safetensors", {"format": "pt"})
    config = json.loads((packed / "config.json").read_text())
    (packed / "config.json").write_text(json.dumps(config | {"quantization_config": writer.config}))
    return Tiny(packed, model.window, model.vocab), Tiny(twin, model.window, model.vocab)
