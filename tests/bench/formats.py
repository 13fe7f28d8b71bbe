"""Quantised checkpoints beside attnc's own int4: `python -m tests.bench.formats`. On Linux.

The model has SmolLM2-1.7B's layers, with random weights.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import attnc
from attnc.columns import aligned
from tests.bench.meters import ATTNC, measured
from tests.support.quantised import Awq, BlockFp8, Gptq, quantised
from tests.support.tiny import make

WRITERS = {
    "floats": None,
    "gptq": Gptq(group=128),
    "act-order": Gptq(group=128, act_order=True),
    "awq": Awq(group=128),
    "fp8": BlockFp8(weight_block_size=[128, 128]),
}
RACED = ("floats", "floats-blocks", "gptq", "gptq-blocks", "act-order", "awq")
SIZES = {"hidden_size": 2048, "intermediate_size": 8192, "max_position_embeddings": 4096}
SIZES |= {"num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 64}


def compiling(scratch, layers):
    """Leaves each build in `scratch`, under its writer's name. `-blocks` has no integer product."""
    base = make("llama", scratch / "base", num_hidden_layers=layers, **SIZES)
    yield ["checkpoint", "its MiB", "quant", "folder's MiB", "CPU seconds", "peak MiB"]
    for name, writer in WRITERS.items():
        model = quantised(base, scratch / "source", writer)[0] if writer else base
        quant = "int8" if name == "fp8" else "int4"
        cost = measured([*ATTNC, "compile", model.spec, "--quant", quant, "-o", scratch / name])
        files = model.folder / "model.safetensors", scratch / name / "model.onnx.data"
        before, after = (str(file.stat().st_size >> 20) for file in files)
        yield [name, before, quant, after, f"{cost.cpu_seconds:.1f}", f"{cost.peak_mib:.0f}"]
        if name in ("floats", "gptq"):
            attnc.compile(
                model.spec, scratch / f"{name}-blocks", quant=quant, without=["long_prompts"]
            )
        shutil.rmtree(scratch / "source", ignore_errors=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4)
    with tempfile.TemporaryDirectory() as name:
        print(aligned([*compiling(Path(name), parser.parse_args().layers)]), end="\n\n", flush=True)
        folders = [Path(name, each) for each in RACED]
        print(attnc.bench(*folders, lengths=[128, 1024], memory="none", threads=2))
