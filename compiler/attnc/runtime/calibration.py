"""Runs text through a model, and finds the range of each channel of its caches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from attnc import manifest
from attnc.diagnostics import error
from attnc.ir.attention import Rotation
from attnc.ir.model import Model
from attnc.ir.program import Attend, Linear, Tensor
from attnc.ir.runs import Rotate
from attnc.runtime.driver import Driver

_LONGEST_STEP = 512
_OPENING = 80  # characters


def built_in_passages() -> list[str]:
    """Prose, chat, code, numbers and several scripts. `verify` uses other text.

    It comes as one long text, since keys can depend on their position, and then as the opening of
    each part, since a first token's keys are like no others.
    """
    parts = Path(__file__).with_suffix(".txt").read_text(encoding="utf-8").split("\n---\n")
    return ["\n\n".join(parts), *(part[:_OPENING] for part in parts)]


def cache_ranges(
    folder: Path, model: Model, sequences: Sequence[Sequence[int]], tell: Callable[[str], None]
) -> dict[str, NDArray[np.float64]]:
    """[kv_heads, head_dim] for each cache: the largest size that a channel can be expected to have.

    RoPE turns a key's channels in pairs, so at some position either takes the length of the pair.
    """
    contract = manifest.read(folder)["contract"]
    caches = [state for state in contract["states"] if state["update"] != "replace"]
    # A ring is read after each step, before the next can overwrite it.
    step = min(_LONGEST_STEP, *(cache["shape"][1] for cache in caches))
    driver = Driver(folder, max_length=max(map(len, sequences)))
    attends = (t for t in model.decoder.tensors if isinstance(t.op, Attend) and t.op.states)
    rotations = {t.op.states[0].name: _rotation_of_keys(t) for t in attends}
    ranges = {cache["name"]: np.zeros(cache["shape"][::2]) for cache in caches}
    for number, ids in enumerate(sequences, 1):
        tell(f"running text {number} of {len(sequences)}")
        driver.reset()
        while (done := driver.lengths[0]) < len(ids):
            driver.step([ids[done : max(done + step, contract["prefix"])]])
            for cache in caches:
                name = cache["name"]
                sizes = np.abs(driver.caches[name].numpy()[0], dtype=np.float32)
                if rotation := rotations.get(name):
                    partners = sizes[..., rotation.partners(sizes.shape[-1])]
                    turned = 2 * len(rotation.frequencies)
                    sizes[..., :turned] = np.hypot(sizes, partners)[..., :turned]
                ranges[name] = np.maximum(ranges[name], sizes.max(axis=1))
    if broken := [name for name, found in ranges.items() if not np.isfinite(found).all()]:
        raise error(f"`{broken[0]}` holds NaN or infinity", hint="check it with `attnc verify`")
    return ranges


def _rotation_of_keys(attend: Tensor) -> Rotation | None:
    """The group's own, or one that the spec applies to each head since the keys' projection."""
    assert isinstance(attend.op, Attend)
    group, key = attend.op.layer.group, attend.inputs[1]
    while key.inputs and not (group.rope or isinstance(key.op, Linear)):
        if isinstance(key.op, Rotate) and key.op.per == group.head_dim:
            return key.op.rotation
        key = key.inputs[0]
    return group.rope
