"""Puts an adapter on a transformers model with PEFT, unmerged, as it was trained."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

from safetensors import safe_open

from attnc.checkpoints.peft import WEIGHTS
from attnc.runtime.libraries import reporting


def with_adapter(model: Any, adapter: Path) -> Any:
    """The model itself, changed in place."""
    import peft

    with reporting(f"PEFT cannot load {adapter}"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if (vocab := _saved_vocabulary(model, adapter)) is not None:
            model.resize_token_embeddings(vocab, mean_resizing=False)
        return peft.PeftModel.from_pretrained(model, adapter).get_base_model().eval()


def _saved_vocabulary(model: Any, adapter: Path) -> int | None:
    """PEFT leaves it to its caller to resize the base to the tables that an adapter saved."""
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    modules = [name for name, module in model.named_modules() if module in tables]
    names = tuple(f".{m}{inner}.weight" for m in modules for inner in ("", ".base_layer"))
    with safe_open(adapter / WEIGHTS, "numpy") as file:
        saved = [key for key in file.keys() if key.endswith(names)]  # noqa: SIM118
        sizes = (file.get_slice(key).get_shape()[0] for key in saved)
        return next((size for size in sizes if size != len(tables[0].weight)), None)
