"""Loading a spec for a command, which unlike the frontend may look at the checkpoint."""

from __future__ import annotations

import re
from dataclasses import replace

from attnc.diagnostics import AttncError, warning
from attnc.frontend.load import load
from attnc.ir.model import Checkpoint, Spec
from attnc.options import Options, StrPath, spelling
from attnc.textfiles import read_json


def load_spec(path: StrPath, options: Options, *, shrink: bool = False) -> Spec:
    """A target that `--provider` moves to a GPU takes the checkpoint's own 16-bit type."""
    spec = load(path, options, shrink=shrink)
    target, model = spec.target, spec.model
    if not (target.dtype_is_open and target.computes_in_16_bits and model.checkpoint):
        return spec
    doubts = []
    try:
        dtype = _stored_type(model.checkpoint)
    except AttncError:
        message = "the dtype is bf16, since the checkpoint's own could not be read"
        dtype, doubts = "bf16", [warning(message, hint="`--dtype` chooses another")]
    if dtype not in ("f16", "bf16"):
        return spec
    spec = load(path, options | Options(dtype="bf16" if model.no_f16 else dtype), shrink=shrink)
    return replace(spec, warnings=(*spec.warnings, *doubts))


def _stored_type(checkpoint: Checkpoint) -> str | None:
    from attnc.checkpoints.locate import local_folder, locate

    if not (local_folder(checkpoint) or re.fullmatch(r"\w[^/]*/[^/]+", checkpoint.location)):
        return None  # a folder that is not there yet, which planning can do without
    file = locate(checkpoint, weights=False) / "config.json"
    config = read_json(file) if file.is_file() else {}
    sections = [s for s in (config, config.get("text_config")) if isinstance(s, dict)]
    stated = (section.get(key) for section in sections for key in ("dtype", "torch_dtype"))
    return next((spelling(text) for text in stated if isinstance(text, str)), None)
