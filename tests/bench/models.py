"""The checkpoints that the speed figures are about. All have random weights."""

import json
import math
import re
import shutil

import ml_dtypes
import numpy as np

import attnc
from attnc.frontend.load import load
from attnc.ir.program import Linear, Norm
from attnc.ir.proofs import analyse
from attnc.resources import SPECS
from tests.bench.peer import made_once
from tests.support import tiny_tokenizer

# The 12B's attention and little else, so that attention is what is measured.
_THIN = {
    "vocab_size": 49152,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 256,
    "num_global_key_value_heads": 1,
    "global_head_dim": 512,
    "sliding_window": 1024,
    "max_position_embeddings": 32768,
}
# What the builder needs of config.json, beyond the sizes that the ready spec states.
_CONFIGS = {
    "qwen3": {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "rope_theta": 1e6},
    "gemma3": {"model_type": "gemma3_text", "architectures": ["Gemma3ForCausalLM"]},
}


def checkpoint(name, root):
    """The folder of `thin-gemma4`, or of a ready spec's model. Its spec is `model.kv` there."""
    make = _thin_gemma4 if name == "thin-gemma4" else lambda folder: _real_shape(name, folder)
    return made_once(root / "checkpoint", make)


def reach(model, group):
    """The most keys that a query reads."""
    return analyse(group.mask, group.heads, model.positions).reach


def write_random_weights(model, file, prefix="model."):
    """In bf16, from a short run of noise that repeats. Norms multiply by 1. Gives the size."""
    ops = (tensor.op for tensor in model.decoder.tensors)
    norms = {op.weight: 1 - op.offset for op in ops if isinstance(op, Norm)}
    header, end = {}, 0
    for weight in model.weights:
        start, end = end, end + 2 * math.prod(weight.shape)
        name = re.sub(r"^model\.", prefix, weight.name)
        header[name] = {"dtype": "BF16", "shape": weight.shape, "data_offsets": [start, end]}
    encoded = json.dumps(header).encode()
    random = np.random.default_rng(0)
    noise = random.normal(0, 0.02, 4_000_037).astype(ml_dtypes.bfloat16)
    with file.open("wb") as stream:
        stream.write(len(encoded).to_bytes(8, "little") + encoded)
        for weight in model.weights:
            left = math.prod(weight.shape)
            while left:
                piece = noise[random.integers(len(noise) // 2) :][:left]
                stream.write(
                    np.full_like(piece, norms[weight]).tobytes()
                    if weight in norms
                    else piece.tobytes()
                )
                left -= len(piece)
    return end


def _real_shape(name, folder):
    model = load(shutil.copy(SPECS / f"{name}.kv", folder / "model.kv"), {}).model
    write_random_weights(model, folder / "model.safetensors")
    tiny_tokenizer.write(folder, 384)
    linears = {t.op.weight.name: t for t in model.decoder.tensors if isinstance(t.op, Linear)}
    up, group = linears["model.layers.0.mlp.up_proj.weight"], model.groups[0]
    config = _CONFIGS[name] | {
        "vocab_size": model.vocab,
        "hidden_size": up.inputs[0].width,
        "intermediate_size": up.width,
        "num_hidden_layers": len(model.layers),
        "num_attention_heads": group.heads,
        "num_key_value_heads": group.kv_heads,
        "head_dim": group.head_dim,
        "max_position_embeddings": model.positions,
        "tie_word_embeddings": True,
        "dtype": "bfloat16",
        "pad_token_id": tiny_tokenizer.PAD,
        "eos_token_id": tiny_tokenizer.STOP,
        "bos_token_id": tiny_tokenizer.BOS,
    }
    if reach(model, group) < model.positions:
        config["sliding_window"] = reach(model, group)
    (folder / "config.json").write_text(json.dumps(config))


def _thin_gemma4(folder):
    """It has the 12B's media layout."""
    from tests.support.tiny import make

    make("gemma4", folder, **_THIN)
    # The builder reads only the published spelling of the global layer's shape.
    config = json.loads((folder / "config.json").read_text())
    del config["text_config"]["per_layer_config"]
    config["text_config"] |= _THIN
    (folder / "config.json").write_text(json.dumps(config))
    attnc.init(folder, folder / "model.kv")
