"""Gives transformers a quantised checkpoint as the floats that it stands for.

Its own loaders need each format's library, often a GPU, and they round activations.
"""

from __future__ import annotations

import copy
from pathlib import Path
from typing import Any

import numpy as np

from attnc.checkpoints.formats.coded import Coded
from attnc.checkpoints.formats.mxfp4 import Mxfp4
from attnc.checkpoints.formats.registry import read_weights
from attnc.checkpoints.shards import FLOATS


def from_decoded(loader: Any, checkpoint: Path, config: Any, **arguments: Any) -> Any:
    """As `loader.from_pretrained`. transformers decodes MXFP4 itself, so that is left to it."""
    import torch
    from transformers.pytorch_utils import Conv1D

    config, entries = copy.deepcopy(config), read_weights(checkpoint)
    coded = {type(entry) for entry in entries.values() if isinstance(entry, Coded)}
    if coded != {Mxfp4}:
        for section in (config, config.get_text_config()):
            vars(section).pop("quantization_config", None)
    if coded <= {Mxfp4}:
        return loader.from_pretrained(checkpoint, config=config, use_safetensors=True, **arguments)
    with torch.device("meta"):
        empty = loader.from_config(copy.deepcopy(config), trust_remote_code=False)
    transposed = [f"{name}.weight" for name, m in empty.named_modules() if isinstance(m, Conv1D)]
    tensors = {}
    for name, entry in entries.items():
        if isinstance(entry, Coded) and any(each.endswith(name) for each in transposed):
            entry = entry.for_transposed()
        if entry.dtype in FLOATS:
            tensors[name] = torch.from_numpy(entry.whole().astype(np.float32, copy=False))
    return type(empty).from_pretrained(None, config=config, state_dict=tensors, **arguments)
