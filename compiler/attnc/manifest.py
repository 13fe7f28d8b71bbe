"""`attnc.json`: what a model folder says about itself."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict, cast

from attnc.diagnostics import error
from attnc.options import DType, Io, Logits, Provider, Quant, StateType, StateUpdate, StrPath
from attnc.textfiles import read_json

FILE = "attnc.json"
FORMAT = 3
# The options that can change what a spec computes, since it may ask what its target supports.
SPEC_OPTIONS = ("dtype", "features", "genai", "opset", "ort", "provider", "quant", "target")


class Requires(TypedDict):
    """The oldest releases that run the model. `genai` is None if no genai config was written."""

    onnxruntime: str
    genai: str | None


class StateEntry(TypedDict):
    """A tensor that is the graph input `name` before a step and the output `output` after it.

    `shape` leaves out the batch axis. A `replace` state always has that shape. The others are
    [heads, slots, width]: `append` starts with no slots, and `scatter` and `ring` have `slots`, or
    as many as the longest sequence if that is fewer. A query needs the last `reach` positions, its
    own included. A state that is not `rewindable` goes back only to 0 once it has dropped anything.
    The output of a `scatter` or `ring` state must be bound to its input's buffer.
    """

    name: str
    output: str
    layer: int
    shape: list[int]
    dtype: StateType
    update: StateUpdate
    rewindable: bool
    reach: int | None


class KernelEntry(TypedDict):
    """The attention kernel that each phase of a group is predicted to use."""

    group: str
    layers: list[int]
    prefill: str
    decode: str


class ImagesEntry(TypedDict):
    """How images reach the encoder. A token has `merge` patches on a side.

    A `whole` image has `side` pixels on a side. `marker` is what a prompt holds for one image.
    An encoder that `mixes_patches` takes one image at a time. A `spatial` decoder takes
    `position_ids` with three axes.
    """

    inputs: Literal["list", "grid", "whole"]
    merge: int
    side: int | None
    patch: int | None
    marker: list[int]
    mixes_patches: bool
    spatial: bool


class MediaEntry(TypedDict):
    """Placeholder ids and the widths of the media graphs' inputs. Audio may be absent.

    With `host_embedding`, the embedding graph runs on the CPU, wherever the decoder does.
    """

    hidden: int
    image_token: int
    patch_width: int
    audio_token: int | None
    samples_per_token: int | None
    host_embedding: NotRequired[bool]
    images: NotRequired[ImagesEntry]


class Contract(TypedDict):
    """What a driver must know. A step may not split a run of `block_tokens` or the `prefix`.

    `session_options` are attributes or config entries of `onnxruntime.SessionOptions`.
    `batch_turns` says that a batch may send several tokens in more than one step, and `abilities`
    what genai can do. `experts` is there if the model has any. In its `length_states` the graph
    keeps each row's length, to check genai's steps. Any other driver feeds zeros of that `shape`.
    """

    provider: Provider
    dtype: DType
    quant: Quant
    io: Io
    logits: Logits
    capacity: int
    vocab: int
    fixed_buffers: bool
    windows: list[int]
    block_tokens: list[list[int]]
    prefix: int
    media: MediaEntry | None
    scores: list[str]
    states: list[StateEntry]
    session_options: dict[str, Any]
    kernels: list[KernelEntry]
    batch_turns: bool
    abilities: dict[str, bool]
    experts: NotRequired[bool]
    length_states: NotRequired[list[StateEntry]]
    refused_tokens: NotRequired[list[int]]  # placeholders of media that the model does not take


class Tokens(TypedDict):
    bos: int | None
    pad: int
    stop: list[int]


class Weights(TypedDict):
    """A hub id and commit, or a folder's name, and a digest of all that decided the data file.

    `checksum` is of the checkpoint's numbers alone, with a merged adapter's. `configs` is a digest
    of a local checkpoint's configs and tokenizer.
    """

    location: str
    revision: str | None
    fingerprint: str
    checksum: NotRequired[str]
    configs: NotRequired[str]


class TextAccuracy(TypedDict):
    """The figures of `attnc.Verification.accuracy`. A user's own text is not named."""

    built_in: bool
    positions: int
    divergence: float
    agreement: float
    perplexity: float
    reference_perplexity: float


class Verified(TypedDict):
    """What the last `verify` that passed measured. `error` is an exact build's largest."""

    reference: str
    onnxruntime: str
    provider: Provider
    error: NotRequired[float]
    text: NotRequired[TextAccuracy]


class Adapter(TypedDict):
    """A hub id and its commit, or a folder's name. `sha256` is that of the adapter's tensors.

    `configs` is a digest of a local adapter's config and tokenizer.
    """

    location: str
    revision: str | None
    sha256: str
    configs: NotRequired[str]


class Source(TypedDict):
    """The folder's copy of its spec, and those of `SPEC_OPTIONS` that were given."""

    file: str
    options: dict[str, Any]


class Layout(TypedDict):
    """Where the decoder and the data file lie, if the folder is laid out for another library."""

    name: str
    graph: str
    data: str


USUAL_LAYOUT = Layout(name="genai", graph="model.onnx", data="model.onnx.data")


class AdapterKeys(TypedDict, total=False):
    """`adapter` was merged into the weights. Each switchable one has its `adapter_file`."""

    adapter: Adapter
    switchable_adapters: dict[str, Adapter]


class Manifest(AdapterKeys):
    """The whole file. A key that an older folder lacks is optional, or its migration adds it.

    `files` lists what attnc wrote into the folder: it replaces those and no others. `graphs` has
    the SHA-256 of each graph file, and `data_sha256` that of the data file.
    `configs` has that of each config and tokenizer file, to tell whether the user has edited it.
    `published` has the SHA-256 of each file that attnc leaves alone once it is edited.
    """

    format: int
    attnc: str
    requires: Requires
    contract: Contract
    tokens: Tokens
    weights: Weights | None
    limits: list[str]
    files: list[str]
    plan: dict[str, Any]
    graphs: NotRequired[dict[str, str]]
    configs: NotRequired[dict[str, str]]
    data_sha256: NotRequired[str]
    published: NotRequired[dict[str, str]]
    spec: NotRequired[Source]
    layout: NotRequired[Layout]
    verified: NotRequired[Verified]


def read(folder: StrPath) -> Manifest:
    """The manifest of a compiled folder, in today's format whichever one the file has."""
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
    try:
        for number, migrate in _MIGRATIONS.items():
            if data["format"] == number:
                migrate(data)
                data["format"] += 1
        _validate(data)
    except (KeyError, TypeError, AttributeError, ValueError) as problem:
        raise error(
            f"{path} is not a manifest that attnc wrote",
            hint="compile into a new folder",
            notes=[f"it has no key {problem}" if isinstance(problem, KeyError) else str(problem)],
        ) from None
    return cast(Manifest, data)


def adapter_file(name: str) -> str:
    return f"{name}.onnx_adapter"


def layout_of(described: Manifest) -> Layout:
    return described.get("layout", USUAL_LAYOUT)


def is_file_name(name: object) -> bool:
    """A compile removes the files that a manifest lists, so none may lead out of the folder."""
    return isinstance(name, str) and all(
        re.fullmatch(r"\w[\w.-]{0,254}", p) for p in name.split("/")
    )


def least_allocation(contract: Contract) -> int:
    """A ring that cannot be rewound evicts by shifting, and needs all its slots."""
    rings = (s for s in contract["states"] if s["update"] == "ring" and not s["rewindable"])
    return max((ring["shape"][1] for ring in rings), default=0)


def inner_models(folder: StrPath) -> str | None:
    """A hint for a folder that `--all-targets` wrote."""
    found = sorted(str(path.parent) for path in Path(folder).glob(f"*/{FILE}"))
    return f"name one model, such as {' or '.join(found[:3])}" if found else None


def _from_format_1(data: dict[str, Any]) -> None:
    """Format 1 knew only keys and values, and left the rest of the contract in the plan."""
    contract, plan = data["contract"], data["plan"]
    reaches = {n: group["mask"]["reach"] for group in plan["groups"] for n in group["layers"]}
    unwrapped = "scatter" if contract["fixed_buffers"] else "append"
    contract["states"] = [
        {
            "name": f"past_key_values.{cache['layer']}.{part}",
            "output": f"present.{cache['layer']}.{part}",
            "layer": cache["layer"],
            "shape": [cache["kv_heads"], cache["slots"], cache["head_dim"]],
            "dtype": contract["dtype"],
            "update": "ring" if cache["ring"] else unwrapped,
            "rewindable": not (cache["ring"] and cache["reach"] > cache["slots"]),
            "reach": reaches[cache["layer"]],
        }
        for cache in contract["caches"]
        for part in ("key", "value")
    ]
    unplanned = plan["decisions"]["no_memory_pattern"]["on"]
    contract["session_options"] = {"enable_mem_pattern": False} if unplanned else {}
    contract["kernels"] = [
        {"group": group["name"], "layers": group["layers"]}
        | {phase: predicted["kernel"] for phase, predicted in group["kernels"].items()}
        for group in plan["groups"]
    ]
    contract["batch_turns"] = all(group["form"] != "gqa" for group in plan["groups"])
    contract["abilities"] = {need: has["available"] for need, has in plan["abilities"].items()}


def _from_format_2(data: dict[str, Any]) -> None:
    """These two only repeated `contract.states`."""
    del data["aliases"], data["contract"]["caches"]


_MIGRATIONS = {1: _from_format_1, 2: _from_format_2}


def _validate(data: dict[str, Any]) -> None:
    import msgspec  # which `explain` and `check` do without

    found = msgspec.convert(data, Manifest)
    spec = [found["spec"]["file"]] if "spec" in found else []
    for name in (*found["files"], *spec, *layout_of(found).values()):
        if not is_file_name(name):
            raise ValueError(f"{name!r} is not the name of a file in the folder")
