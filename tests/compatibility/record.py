"""Write a release's fixtures, with that release: `python -m tests.compatibility.record`.

The release's folder must already hold what a user writes: `specs/builtins.kv` with its import,
`exaone4.kv` and `script.py`. What a release stored never changes. Its `script.py`, `api.txt` and
`commands.txt` stand for its docs, and go when the next release is recorded.
"""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import peft
import torch
from transformers import Exaone4Config, Exaone4ForCausalLM

import attnc
from attnc.resources import SPECS
from tests.compatibility import fixtures
from tests.support import tiny_tokenizer
from tests.support.tiny import make

READY = ("gemma4", "gemma4-26b", "gpt-oss", "lfm2", "llama3.2", "qwen3.5", "smollm2")
SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}


def write_own_family():
    """The checkpoint of a family that only the user's own file describes."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 384, "num_hidden_layers": 4, "max_position_embeddings": 128}
    config = Exaone4Config(num_key_value_heads=1, sliding_window=8, **sizes, **SMALL)
    model = Exaone4ForCausalLM(config)
    for tensor in model.state_dict().values():
        tensor.normal_(mean=1 if tensor.ndim == 1 else 0, std=0.2)
    model.save_pretrained("checkpoints/family")
    tiny_tokenizer.write(Path("checkpoints/family"), config.vocab_size)
    attnc.init("checkpoints/family", "family.kv", family="exaone4.kv")


def write_adapter(base):
    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, target_modules=["q_proj", "down_proj"])
    config.init_lora_weights = False
    base.model.name_or_path = "checkpoints/windowed"
    peft.get_peft_model(base.model, config).save_pretrained("adapter")
    Path("adapter/README.md").unlink()


def write_sources():
    write_adapter(make("mistral", "checkpoints/windowed", num_key_value_heads=1, **SMALL))
    vision = {"patch_size": 1, "pooling_kernel_size": 3, "mm_embed_dim": 32}
    vision |= {"output_proj_dims": 32, "mm_posemb_size": 70, "num_soft_tokens": 70}
    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    make("gemma4", "checkpoints/media", vision_config=vision, **SMALL, **layers)
    narrow = {"num_key_value_heads": 1, "head_dim": 16, **SMALL}
    make("qwen3_moe", "checkpoints/experts", **narrow)
    make("qwen3_5_text", "checkpoints/recurrent", **narrow)
    for name in ("media", "windowed", "experts", "recurrent"):
        attnc.init(f"checkpoints/{name}", f"{name}.kv")
    write_own_family()
    attnc.calibrate("windowed.kv", tokens=2048, capacity=fixtures.CAPACITY)
    # As Windows PowerShell's `>` saves it.
    Path("powershell.kv").write_text(Path("windowed.kv").read_text(), "utf-16", newline="\r\n")
    for name in READY:
        shutil.copyfile(SPECS / f"{name}.kv", f"specs/{name}.kv")
    for spec in (*Path().glob("*.kv"), *Path("specs").glob("*.kv")):
        if spec.name != "exaone4.kv":
            attnc.lock(spec)


def write_models():
    replies = {}
    for name, (spec, options) in fixtures.MODELS[attnc.__version__].items():
        folder = attnc.compile(spec, f"models/{name}", capacity=fixtures.CAPACITY, **options).folder
        np.save(f"models/{name}.npy", fixtures.conversation(folder))
        replies[name] = fixtures.reply(folder)
    return replies


def main():
    root = (fixtures.HERE / attnc.__version__).resolve()
    snapshots = SPECS.parent / "tests/snapshots/architecture"
    shutil.copyfile(snapshots / "the_public_api.txt", root / "api.txt")
    shutil.copyfile(snapshots / "the_commands_and_flags.txt", root / "commands.txt")
    os.chdir(root)
    write_sources()
    answers = {"replies": write_models()}
    Path("answers.json").write_text(json.dumps(answers, indent=2) + "\n")


if __name__ == "__main__":
    main()
