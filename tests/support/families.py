"""What the tests of the families share: scenarios, references and edited models."""

import functools
import json
import shutil

import numpy as np
from safetensors.numpy import save_file

import attnc
from tests.support.tiny import Tiny, tiny

ONE_ROW = [
    "prompt",
    "long prompt",
    "decode past the window",
    "lengths around the window",
    "chunks",
    "long second turn",
]
SCENARIOS = [*ONE_ROW, "padded batch"]


@functools.cache
def logits(name, ids):
    return tiny(name).logits(ids)


def reference(name):
    return lambda ids: logits(name, tuple(ids))


def edited(model, folder, old, new):
    """The model compiled from its spec with one change."""
    text = model.spec.read_text()
    assert old in text
    (folder / "edited.kv").write_text(text.replace(old, new))
    return attnc.compile(folder / "edited.kv", folder / "out", weights=model.folder, capacity=64)


def rewritten(model, folder, tensors, **settings):
    shutil.copytree(model.folder, folder)
    save_file(
        {k: np.ascontiguousarray(v) for k, v in tensors.items()}, folder / "model.safetensors"
    )
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | settings))
    return Tiny(folder, model.window, model.vocab)
