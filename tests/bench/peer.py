"""The peer: exports made by onnxruntime-genai's own model builder."""

import hashlib
import shutil
import subprocess
import sys
from pathlib import Path

CACHE = Path.home() / ".cache" / "attnc-bench"

# The builder exports Gemma-4 only with this transformers, and without the `kernels` package.
_PINS = ["transformers==5.12.1", "huggingface-hub>=1.5,<2", "tokenizers>=0.22,<=0.23.0"]
_LAUNCH = (
    "import runpy, sys; sys.path.insert(0, sys.argv.pop(1)); sys.modules['kernels'] = None; "
    "runpy.run_module('onnxruntime_genai.models.builder', run_name='__main__', alter_sys=True)"
)


def builder_command(checkpoint, out, precision="fp32"):
    return [
        *(sys.executable, "-c", _LAUNCH, str(_libraries())),
        *("-i", str(checkpoint), "-o", str(out), "-c", str(CACHE / "builder-scratch")),
        *("-p", precision, "-e", "cpu"),
        *("--extra_options", "hf_token=false", "prune_lm_head=true"),
    ]


def builder_export(checkpoint, precision="fp32"):
    """The builder's folder for a checkpoint folder, made once."""
    stamps = sorted((f.name, f.stat().st_mtime_ns) for f in Path(checkpoint).glob("*.safetensors"))
    key = hashlib.sha256(f"{Path(checkpoint).resolve()}{stamps}".encode()).hexdigest()[:12]
    out = CACHE / f"builder-{precision}-{key}"
    _make(out, lambda staged: builder_command(checkpoint, staged, precision))
    return out


def _libraries():
    folder = CACHE / "builder-libraries"
    _make(folder, lambda staged: [sys.executable, "-m", "pip", "install", "-t", staged, *_PINS])
    return folder


def _make(folder, command):
    if folder.exists():
        return
    staged = folder.with_name(f"{folder.name}.part")
    shutil.rmtree(staged, ignore_errors=True)
    CACHE.mkdir(parents=True, exist_ok=True)
    done = subprocess.run(command(staged), capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"could not make {folder.name}:\n{done.stderr[-3000:]}")
    staged.rename(folder)
