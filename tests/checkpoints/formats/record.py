"""Has each format's own library pack a matrix and decode it again, into `written/`.

These libraries cannot be installed together with the tests' own, so their files are kept.

    pip install --no-deps --target DIR auto-gptq autoawq gptqmodel nvidia-modelopt ...
    PYTHONPATH=DIR python tests/checkpoints/formats/record.py
"""

import importlib
import importlib.util
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import save_file

FOLDER = Path(__file__).with_name("written")
OUT, IN, GROUP = 32, 96, 32
BY_GPTQMODEL = {"meta": {"quantizer": ["gptqmodel:7.7.0"]}}
CASES = {}


def inner_module(name):
    """Without its packages' own imports, which need an older transformers."""
    parts = name.split(".")
    for package in (".".join(parts[:end]) for end in range(1, len(parts))):
        if package not in sys.modules:
            spec = importlib.util.find_spec(package)
            sys.modules[package] = importlib.util.module_from_spec(spec)
    return importlib.import_module(name)


def on_grid(bits, *, group=GROUP, symmetric=False, act_order=False, least_zero=1):
    """A linear whose weights the packer need not round, in numbers that f16 multiplies exactly."""
    groups = torch.arange(IN) // group
    groups = groups[torch.randperm(IN)] if act_order else groups
    shape = (OUT, int(groups.max()) + 1)
    scales = torch.randint(1, 8, shape) / 2.0 ** (bits + 4)
    zeros = torch.randint(least_zero, 2**bits, shape).float()
    zeros = torch.full(shape, 2.0 ** (bits - 1)) if symmetric else zeros
    linear = torch.nn.Linear(IN, OUT, bias=False)
    linear.weight.data = (torch.randint(2**bits, (OUT, IN)) - zeros[:, groups]) * scales[:, groups]
    return linear.half(), scales, zeros, groups.int()


def keep(name, config, tensors, decoded):
    CASES[name] = config
    tensors = {f"layer.{key}": value.contiguous() for key, value in tensors.items()}
    save_file(tensors | {"decoded": decoded.contiguous()}, FOLDER / f"{name}.safetensors")


def auto_gptq(name, bits, group=GROUP, **grid):
    module = inner_module("auto_gptq.nn_modules.qlinear.qlinear_cuda")
    layer = module.QuantLinear(bits, group, IN, OUT, False)
    layer.pack(*on_grid(bits, group=IN if group < 0 else group, **grid))
    config = {"quant_method": "gptq", "bits": bits, "group_size": group}
    config |= {"desc_act": "act_order" in grid, "sym": "symmetric" in grid}
    keep(name, config, layer.state_dict(), layer(torch.eye(IN).half()).T)


def gptqmodel(name, bits, layout):
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    layer = TorchLinear(bits, GROUP, False, True, IN, OUT)
    layer.pack_original(*on_grid(bits, act_order=True, least_zero=0))
    layer._init_wf_unsqueeze_buffers()
    decoded = layer.dequantize_weight().T
    if layout == "gptq":
        convert_gptq_v2_to_v1_format_module(layer, SimpleNamespace(bits=bits, pack_dtype=None))
    config = {"quant_method": "gptq", "bits": bits, "group_size": GROUP, "desc_act": True}
    config |= {
        "sym": False,
        "checkpoint_format": layout,
        "meta": {"quantizer": ["gptqmodel:7.7.0"]},
    }
    parts = {key: getattr(layer, key) for key in ("qweight", "qzeros", "scales", "g_idx")}
    keep(name, config, parts, decoded)


def gptqmodel_awq(name, bits):
    from gptqmodel.nn_modules.qlinear.torch_awq import AwqTorchLinear

    layer = AwqTorchLinear(bits, GROUP, False, False, IN, OUT)
    layer.pack(*on_grid(bits, least_zero=0)[:3])
    config = {"quant_method": "awq", "bits": bits, "group_size": GROUP, "version": "gemm"}
    config |= BY_GPTQMODEL
    parts = {key: getattr(layer, key) for key in ("qweight", "qzeros", "scales")}
    keep(name, config, parts, layer(torch.eye(IN).half()).T)


def autoawq(name):
    module = inner_module("awq.modules.linear.gemm")
    linear, scales, zeros, _ = on_grid(4, least_zero=0)
    layer = module.WQLinear_GEMM.from_linear(linear, 4, GROUP, scales=scales.T, zeros=zeros.T)
    config = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "GEMM"}
    decoded = module.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, 4, GROUP)
    keep(name, config, layer.state_dict(), decoded.T)


def modelopt():
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    weight = torch.randn(OUT, IN)
    packed, scale, overall = NVFP4QTensor.quantize(weight, 16)
    decoded = packed.dequantize(scale=scale, double_scale=overall, block_sizes={-1: 16})
    parts = {"weight": packed._quantized_data, "weight_scale": scale, "weight_scale_2": overall}
    keep("modelopt-nvfp4", {"quant_method": "modelopt", "quant_algo": "NVFP4"}, parts, decoded)
    packed, scale = FP8QTensor.quantize(weight)
    parts = {"weight": packed._quantized_data, "weight_scale": scale}
    config = {"quant_method": "modelopt", "quant_algo": "FP8"}
    keep("modelopt-fp8", config, parts, packed.dequantize(scale=scale))


if __name__ == "__main__":
    torch.manual_seed(0)
    auto_gptq("autogptq-4-symmetric", 4, symmetric=True)
    auto_gptq("autogptq-4-act-order", 4, group=64, act_order=True)
    auto_gptq("autogptq-8-by-row", 8, group=-1)
    gptqmodel("gptqmodel-4-v1", 4, "gptq")
    gptqmodel("gptqmodel-4-v2", 4, "gptq_v2")
    gptqmodel("gptqmodel-8-v2", 8, "gptq_v2")
    gptqmodel_awq("gptqmodel-awq-8", 8)
    autoawq("autoawq-4")
    modelopt()
    lines = ",\n".join(f'"{name}": {json.dumps(config)}' for name, config in CASES.items())
    (FOLDER / "configs.json").write_text(f"{{\n{lines}\n}}\n")
