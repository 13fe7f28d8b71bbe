"""Write a release's fixtures, with that release: `python -m tests.compatibility.record`.

The release's folder must already hold what a user writes: `specs/builtins.kv` with its import,
`template.jinja` and `script.py`. Once a release is out, its folder never changes.
"""

import json
import os
import runpy
import shutil
import tempfile
from pathlib import Path

import numpy as np

import attnc
from attnc.resources import SPECS
from tests.compatibility import fixtures
from tests.support.tiny import make

READY = ("gemma2", "gemma4-e2b", "gpt2", "phi4-mini", "smollm2")
SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
HOUSE_KEYS = {
    "house_gains": [1.0, 2.0],
    "house_token": 7,
    "house_style": "plain",
    "house_layers": {"01": {"head_dim": 16}},
}


def write_sources():
    make("mistral", "checkpoints/windowed", num_key_value_heads=1, **SMALL)
    vision = {"patch_size": 1, "pooling_kernel_size": 3, "mm_embed_dim": 32}
    vision |= {"output_proj_dims": 32, "mm_posemb_size": 70, "num_soft_tokens": 70}
    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    make("gemma4", "checkpoints/media", vision_config=vision, **SMALL, **layers)
    attnc.init("checkpoints/media", "media.kv")
    config = json.loads(Path("checkpoints/windowed/config.json").read_text())
    Path("house").mkdir()
    Path("house/config.json").write_text(json.dumps(config | HOUSE_KEYS, indent=2) + "\n")
    attnc.init("house", "house.kv", template="template.jinja", on_warning=print)
    attnc.init("checkpoints/windowed", "windowed.kv")
    for name in READY:
        shutil.copyfile(SPECS / f"{name}.kv", f"specs/{name}.kv")
    for spec in (*Path().glob("*.kv"), *Path("specs").glob("*.kv")):
        attnc.lock(spec)


def write_models(root):
    replies = {}
    for name, (spec, options) in fixtures.MODELS.items():
        folder = attnc.compile(spec, f"models/{name}", **options).folder
        np.save(f"models/{name}.npy", fixtures.conversation(folder))
        replies[name] = fixtures.reply(folder)
    fixtures.move_manifests(root, root.as_posix(), fixtures.ROOT)
    return replies


def main():
    root = (fixtures.HERE / attnc.__version__).resolve()
    snapshots = SPECS.parent / "tests/snapshots/architecture"
    shutil.copyfile(snapshots / "the_public_api.txt", root / "api.txt")
    shutil.copyfile(snapshots / "the_commands_and_flags.txt", root / "commands.txt")
    os.chdir(root)
    write_sources()
    replies = write_models(root)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(fixtures.unpack(attnc.__version__, Path(scratch)))
        keys = sorted(fixtures.key_paths(runpy.run_path("script.py")["main"]()))
        os.chdir(root)
    answers = {"replies": replies, "keys": keys}
    Path("answers.json").write_text(json.dumps(answers, indent=2) + "\n")


if __name__ == "__main__":
    main()
