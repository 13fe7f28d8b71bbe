"""The peer: exports made by onnxruntime-genai's own model builder."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

CACHE = Path(os.environ.get("ATTNC_BENCH") or Path.home() / ".cache" / "attnc-bench")

# The builder exports Gemma-4 only with this transformers, and without the `kernels` package.
_PINS = ["transformers==5.12.1", "huggingface-hub>=1.5,<2", "tokenizers>=0.22,<=0.23.0"]
# It reads Gemma-3's RoPE settings where transformers 4 kept them, so they are put back there.
_LAUNCH = """
import runpy, sys
sys.path.insert(0, sys.argv.pop(1))
sys.modules["kernels"] = None
from transformers import AutoConfig

def with_old_keys(*arguments, read=AutoConfig.from_pretrained, **options):
    config = read(*arguments, **options)
    if getattr(config, "model_type", None) == "gemma3_text":
        rope = config.rope_parameters
        config.rope_theta = rope["full_attention"]["rope_theta"]
        config.rope_local_base_freq = rope["sliding_attention"]["rope_theta"]
        rope["rope_type"] = "default"
    return config

AutoConfig.from_pretrained = with_old_keys
runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__", alter_sys=True)
"""


def builder_command(checkpoint, out, precision="fp32", *, all_logits=False, recipe=None):
    return [
        *(sys.executable, "-c", _LAUNCH, str(libraries())),
        *("-i", str(checkpoint), "-o", str(out), "-c", str(CACHE / "builder-scratch")),
        *("-p", precision, "-e", "cpu"),
        *("--extra_options", "hf_token=false", f"prune_lm_head={str(not all_logits).lower()}"),
        *([f"algo_config={recipe}"] if recipe else []),
    ]


def builder_export(checkpoint, out, precision, **options):
    """The builder's folder for a checkpoint folder, made unless `out` exists."""
    return made_once(out, lambda to: run(builder_command(checkpoint, to, precision, **options)))


def made_once(folder, make):
    """`make` fills another folder, which gets the name only when it is whole."""
    if not folder.exists():
        staged = folder.with_name(f"{folder.name}.part")
        shutil.rmtree(staged, ignore_errors=True)
        staged.mkdir(parents=True)
        make(staged)
        staged.rename(folder)
    return folder


def libraries():
    install = [sys.executable, "-m", "pip", "install", *_PINS, "-t"]
    return made_once(CACHE / "builder-libraries", lambda to: run([*install, to]))


def run(command):
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr[-3000:])
