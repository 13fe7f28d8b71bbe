"""The files that a release wrote, and the requests whose answers are kept beside them."""

import json
import shutil
from pathlib import Path

import numpy as np

import attnc

HERE = Path(__file__).parent
# Stands for the fixture's folder in a manifest, where 0.1.0 wrote the checkpoint's absolute path.
ROOT = "@ROOT@"
# A folder's spec, and the options that it was compiled with.
MODELS = {
    "ring": ("windowed.kv", {"capacity": 64}),
    "int4": ("windowed.kv", {"capacity": 64, "quant": "int4"}),
    "media": ("media.kv", {"capacity": 64}),
}
_IMAGE, _AUDIO = 5, 8


def unpack(release, folder):
    """A copy that a test may change."""
    shutil.copytree(HERE / release, folder, dirs_exist_ok=True)
    move_manifests(folder, ROOT, folder.as_posix())
    return folder


def move_manifests(folder, old, new):
    for path in folder.glob("models/*/attnc.json"):
        path.write_text(path.read_text().replace(old, new))


def conversation(folder):
    """The logits after a prompt that passes the window, three tokens and a second turn."""
    prompt, media = list(range(20, 31)), None
    if entry := json.loads((folder / "attnc.json").read_text())["contract"]["media"]:
        prompt[2:8] = [_IMAGE] * 3 + [40] + [_AUDIO] * 2
        pixels, samples = 3 * entry["patch_width"], 2 * entry["samples_per_token"]
        media = {
            "pixel_values": np.abs(np.sin(np.arange(pixels))).reshape(1, 3, -1),
            "pixel_position_ids": np.array([[[0, 0], [1, 0], [2, 0]]]),
            "audio_embeds": np.cos(np.arange(samples)).reshape(1, 2, -1),
        }
    driver = attnc.Driver(folder, threads=1)
    logits = [driver.step([prompt], media)]
    logits += [driver.step([step]) for step in ([50], [51], [52], [60, 61, 62])]
    return np.concatenate(logits)


def reply(folder):
    return "".join(attnc.run(folder, "Why is the sky blue?", max_tokens=8))


def key_paths(data, above=""):
    """Every key of some JSON data, but for the names of optimisations, which may change."""
    if isinstance(data, list | tuple):
        return {path for item in data for path in key_paths(item, above)}
    if not isinstance(data, dict) or above.endswith(".decisions"):
        return set()
    paths = {f"{above}.{key}": value for key, value in data.items()}
    return {*paths, *(below for path, value in paths.items() for below in key_paths(value, path))}
