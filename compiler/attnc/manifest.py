"""`attnc.json`: what a model folder says about itself."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

from attnc.diagnostics import error
from attnc.options import DType, Io, Logits, Provider, Quant, StrPath
from attnc.textfiles import read_json

FILE = "attnc.json"
FORMAT = 1


class Requires(TypedDict):
    """The oldest releases that run the model. `genai` is None if no genai config was written."""

    onnxruntime: str
    genai: str | None


class CacheEntry(TypedDict):
    """One layer's key and value caches, each [batch, kv_heads, length, head_dim].

    A fixed buffer has `slots` rows, or as many as the longest sequence if that is fewer. A query
    of a `ring` layer needs the last `reach` positions, its own included.
    """

    layer: int
    kv_heads: int
    head_dim: int
    slots: int
    ring: bool
    reach: int


class MediaEntry(TypedDict):
    """Placeholder ids and the widths of the media graphs' inputs. Audio may be absent."""

    hidden: int
    image_token: int
    patch_width: int
    audio_token: int | None
    samples_per_token: int | None


class Contract(TypedDict):
    """What a driver must know. A step may not split a run of `block_tokens` or the `prefix`."""

    provider: Provider
    dtype: DType
    quant: Quant
    io: Io
    logits: Logits
    capacity: int
    vocab: int
    fixed_buffers: bool
    caches: list[CacheEntry]
    windows: list[int]
    block_tokens: list[list[int]]
    prefix: int
    media: MediaEntry | None
    scores: list[str]


class Tokens(TypedDict):
    bos: int | None
    pad: int
    stop: list[int]


class Weights(TypedDict):
    """The checkpoint's hub id or folder, and a digest of all that decided the data file's bytes."""

    location: str
    revision: str | None
    fingerprint: str


class Manifest(TypedDict):
    """`aliases` maps each output that must be bound to an input's buffer to that input.

    `files` lists what attnc wrote into the folder: it replaces those and no others. `graphs` has
    a digest of each graph file and what it was made from, to tell whether it is up to date.
    """

    format: int
    attnc: str
    requires: Requires
    contract: Contract
    aliases: dict[str, str]
    tokens: Tokens
    weights: Weights | None
    limits: list[str]
    files: list[str]
    plan: dict[str, Any]
    graphs: NotRequired[dict[str, str]]


def read(folder: StrPath) -> Manifest:
    """The manifest of a compiled folder."""
    path = Path(folder) / FILE
    if not path.is_file():
        hint = inner_models(folder) or "run `attnc compile`"
        raise error(f"{folder} is not a compiled model: it has no {FILE}", hint=hint)
    data = read_json(path)
    if type(data.get("format")) is int and data["format"] > FORMAT:
        raise error(
            f"{path} has format {data['format']}, and this attnc reads format {FORMAT}",
            hint="upgrade attnc",
        )
    if not _whole(data):
        raise error(f"{path} is not a manifest that attnc wrote", hint="compile into a new folder")
    return cast(Manifest, data)


def least_allocation(contract: Contract) -> int:
    """A ring that evicts by shifting has a `reach` beyond its slots, and needs them all."""
    rings = (c for c in contract["caches"] if c["ring"] and c["reach"] > c["slots"])
    return max((ring["slots"] for ring in rings), default=0)


def inner_models(folder: StrPath) -> str | None:
    """A hint for a folder that `--all-targets` wrote."""
    found = sorted(str(path.parent) for path in Path(folder).glob(f"*/{FILE}"))
    return f"name one model, such as {' or '.join(found[:3])}" if found else None


def _whole(data: dict[str, Any]) -> bool:
    def has(value: object, keys: frozenset[str]) -> bool:
        return isinstance(value, dict) and keys <= value.keys()

    return (
        has(data, Manifest.__required_keys__ - {"graphs"})
        and isinstance(data.get("graphs", {}), dict)
        and has(data["contract"], Contract.__required_keys__)
        and has(data["tokens"], Tokens.__required_keys__)
        and has(data["requires"], Requires.__required_keys__)
        and (data["weights"] is None or has(data["weights"], Weights.__required_keys__))
        and isinstance(data["files"], list)
        # A compile removes these files, so a name must not lead out of the folder.
        and all(isinstance(n, str) and re.fullmatch(r"\w[\w.-]{0,99}", n) for n in data["files"])
    )
