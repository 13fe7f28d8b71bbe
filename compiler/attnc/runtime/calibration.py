"""Runs text through a model, and measures each channel of its caches and its linears' inputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from attnc import manifest
from attnc.diagnostics import error
from attnc.ir.attention import Rotation
from attnc.ir.model import Model
from attnc.ir.program import Attend, Linear, Tensor
from attnc.ir.runs import Rotate
from attnc.manifest import Contract
from attnc.runtime.driver import Driver

_Sizes = dict[str, NDArray[np.float64]]

_LONGEST_STEP = 256  # each of whose tokens has logits
# An int8 cache is tried on the last tokens of the start of the longest sequences.
_TRIED_SEQUENCES, _TRIED_LENGTH, _TRIED_TOKENS = 2, 256, 48
_OPENING = 80  # characters


def built_in_passages() -> list[str]:
    """Prose, chat, code, numbers and several scripts. `verify` uses other text.

    It comes as one long text, since keys can depend on their position, and then as the opening of
    each part, since a first token's keys are like no others.
    """
    parts = Path(__file__).with_suffix(".txt").read_text(encoding="utf-8").split("\n---\n")
    return ["\n\n".join(parts), *(part[:_OPENING] for part in parts)]


def observe(
    driver: Driver,
    contract: Contract,
    model: Model,
    sequences: Sequence[Sequence[int]],
    taps: Mapping[str, str],
    tell: Callable[[str], None],
) -> tuple[_Sizes, _Sizes]:
    """The largest size to expect of each cache's [kv_heads, head_dim], and each tap's total.

    RoPE turns a key's channels in pairs, so at some position either takes the length of the pair.
    """
    caches = [state for state in contract["states"] if state["update"] != "replace"]
    # A ring is read after each step, before the next can overwrite it.
    step = min([_LONGEST_STEP, *(cache["shape"][1] for cache in caches)])
    sums: _Sizes = {name: np.zeros(1) for name in taps}
    attends = (t for t in model.decoder.tensors if isinstance(t.op, Attend) and t.op.states)
    rotations = {t.op.states[0].name: _rotation_of_keys(t) for t in attends}
    ranges = {cache["name"]: np.zeros(cache["shape"][::2]) for cache in caches}
    for number, ids in enumerate(sequences, 1):
        tell(f"running text {number} of {len(sequences)}")
        driver.reset()
        while (done := driver.lengths[0]) < len(ids):
            driver.step([ids[done : max(done + step, contract["prefix"])]])
            sums = {name: sums[name] + driver.output(tap) for name, tap in taps.items()}
            for cache in caches:
                name = cache["name"]
                sizes = np.abs(driver.caches[name].numpy()[0], dtype=np.float32)
                if rotation := rotations.get(name):
                    partners = sizes[..., rotation.partners(sizes.shape[-1])]
                    turned = 2 * len(rotation.frequencies)
                    sizes[..., :turned] = np.hypot(sizes, partners)[..., :turned]
                ranges[name] = np.maximum(ranges[name], sizes.max(axis=1))
    if broken := [name for name, found in (ranges | sums).items() if not np.isfinite(found).all()]:
        raise error(f"NaN or infinity reaches `{broken[0]}`", hint="check it with `attnc verify`")
    return ranges, sums


def decoded(folder: Path, sequences: Sequence[Sequence[int]]) -> NDArray[np.float32]:
    """Logits of steps of one token, which read the cache as generation does."""
    tried = sorted(sequences, key=len, reverse=True)[:_TRIED_SEQUENCES]
    driver, logits = Driver(folder, max_length=len(tried[0])), []
    prefix = manifest.read(folder)["contract"]["prefix"]
    for ids in tried:
        driver.reset()
        end = min(len(ids), max(_TRIED_LENGTH, prefix + _TRIED_TOKENS))
        prompt = max(end - _TRIED_TOKENS, prefix, 1)
        steps = [ids[:prompt], *([token] for token in ids[prompt:end])]
        logits += [driver.step([step])[0] for step in steps]
    return np.array(logits)


def mean_divergence(wanted: NDArray[np.float32], found: NDArray[np.float32]) -> float:
    want, got = (x - np.logaddexp.reduce(x, axis=1, keepdims=True) for x in (wanted, found))
    return max(float(np.mean(np.sum(np.exp(want) * (want - got), axis=1))), 0.0)


def _rotation_of_keys(attend: Tensor) -> Rotation | None:
    """The group's own, or one that the spec applies to each head since the keys' projection."""
    assert isinstance(attend.op, Attend)
    group, key = attend.op.layer.group, attend.inputs[1]
    while key.inputs and not (group.rope or isinstance(key.op, Linear)):
        if isinstance(key.op, Rotate) and key.op.per == group.head_dim:
            return key.op.rotation
        key = key.inputs[0]
    return group.rope
