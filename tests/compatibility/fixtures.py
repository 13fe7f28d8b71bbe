"""The files that a release wrote, and the requests whose answers are kept beside them."""

import json
import shutil
from pathlib import Path

import numpy as np

import attnc

HERE = Path(__file__).parent
# Stands for the fixture's folder in a manifest, where 0.1.0 wrote the checkpoint's absolute path.
ROOT = "@ROOT@"
_WINDOWED = {
    "ring": ("windowed.kv", {}),
    "int4": ("windowed.kv", {"quant": "int4"}),
    "media": ("media.kv", {}),
}
# Each release's folders: the spec, and the options that it was compiled with beside CAPACITY.
MODELS = {
    "0.1.0": _WINDOWED,
    "0.2.0": _WINDOWED
    | {
        "explicit": ("windowed.kv", {"io": "explicit"}),
        "int8-cache": ("windowed.kv", {"cache_dtype": "int8"}),
        "merged": ("windowed.kv", {"adapter": "adapter"}),
        "switchable": ("windowed.kv", {"switchable_adapters": {"tuned": "adapter"}}),
        "experts": ("experts.kv", {}),
        "experts-int4": ("experts.kv", {"quant": "int4"}),
        "recurrent": ("recurrent.kv", {}),
        "family": ("family.kv", {}),
    },
}
CAPACITY = 64
_IMAGE, _AUDIO = 5, 8


def unpack(release, folder):
    """A copy that a test may change."""
    shutil.copytree(HERE / release, folder, dirs_exist_ok=True)
    for path in folder.glob("models/*/attnc.json"):
        path.write_text(path.read_text().replace(ROOT, folder.as_posix()))
    return folder


def conversation(folder):
    """The logits after a prompt that passes the window, three tokens and a second turn."""
    prompt, media = list(range(20, 31)), None
    described = json.loads((folder / "attnc.json").read_text())
    if entry := described["contract"]["media"]:
        prompt[2:8] = [_IMAGE] * 3 + [40] + [_AUDIO] * 2
        pixels, samples = 3 * entry["patch_width"], 2 * entry["samples_per_token"]
        media = {
            "pixel_values": np.abs(np.sin(np.arange(pixels))).reshape(1, 3, -1),
            "pixel_position_ids": np.array([[[0, 0], [1, 0], [2, 0]]]),
            "audio_embeds": np.cos(np.arange(samples)).reshape(1, 2, -1),
        }
    adapter = next(iter(described.get("switchable_adapters", ())), None)
    driver = attnc.Driver(folder, threads=1, adapter=adapter)
    logits = [driver.step([prompt], media)]
    logits += [driver.step([step]) for step in ([50], [51], [52], [60, 61, 62])]
    return np.concatenate(logits)


def reply(folder):
    if not (folder / "genai_config.json").exists():
        return None
    return "".join(attnc.run(folder, "Why is the sky blue?", max_tokens=8))
