"""A step's images and audio, checked against its placeholder tokens."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from attnc.diagnostics import did_you_mean, error
from attnc.manifest import Contract, MediaEntry
from attnc.runtime.images import GRIDS, PATCH_POSITIONS, PIXELS, split
from attnc.runtime.session import Array, MediaInputs, Rows

SAMPLES = "audio_embeds"
_TYPES = {PIXELS: np.float32, PATCH_POSITIONS: np.int64, GRIDS: np.int64, SAMPLES: np.float32}


def marker_tokens(contract: Contract) -> frozenset[int]:
    """The ids that are not plain text: media placeholders, and tokens that form blocks."""
    media = contract["media"]
    placeholders = [media["image_token"], media["audio_token"]] if media else []
    in_blocks = (token for block in contract["block_tokens"] for token in block)
    refused = contract.get("refused_tokens", ())
    return frozenset(token for token in (*placeholders, *in_blocks, *refused) if token is not None)


def checked_media(
    media: MediaInputs | None, step: Rows, entry: MediaEntry | None
) -> dict[str, Array]:
    """The media as the graphs take it, if there is one feature for each placeholder."""
    if not isinstance(media, Mapping | None):
        raise error("`media` must be a dict of arrays", hint=f"its keys are {', '.join(_TYPES)}")
    given: dict[str, Array] = {}
    for name, array in (media or {}).items():
        if name not in _TYPES:
            known = did_you_mean(str(name), _TYPES) or f"the inputs are {', '.join(_TYPES)}"
            raise error(f"unknown media input `{name}`", hint=known)
        try:
            given[name] = np.ascontiguousarray(array, _TYPES[name])
        except (TypeError, ValueError):
            raise error(f"`{name}` is not an array of numbers") from None
    if entry is None:
        if given:
            raise error("this model was compiled for text alone, and takes no image or audio")
        return {}
    features = sum(image.tokens for image in split(given, entry))
    _check_count("image", features, entry["image_token"], step)
    _check_count("audio", _count_frames(given, entry), entry["audio_token"], step)
    return given


def _count_frames(media: MediaInputs, entry: MediaEntry) -> int:
    if SAMPLES not in media:
        return 0
    if entry["audio_token"] is None:
        raise error("this model takes no audio")
    shape = media[SAMPLES].shape
    if shape[:1] != (1,) or shape[2:] != (entry["samples_per_token"],):
        raise error(
            f"`{SAMPLES}` has shape {list(shape)}",
            hint=f"it must be [1, frames, {entry['samples_per_token']}]",
        )
    return int(shape[1])


def _check_count(kind: str, features: int, token: int | None, step: Rows) -> None:
    placeholders = sum(row.count(token) for row in step) if token is not None else 0
    sampled = features == 0 and all(len(row) == 1 for row in step)
    if placeholders != features and not sampled:
        raise error(
            f"the step has {placeholders} {kind} placeholders and {features} {kind} features",
            hint=f"put token {token} once for each, in the step that carries the {kind}",
        )
