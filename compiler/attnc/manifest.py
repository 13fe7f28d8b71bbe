"""`attnc.json`: what a model folder says about itself."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

from attnc.diagnostics import error
from attnc.options import DType, Io, Logits, Provider, Quant, StateType, StateUpdate, StrPath
from attnc.textfiles import read_json

FILE = "attnc.json"
FORMAT = 2
_OPTIONAL_KEYS = ("graphs", "data_sha256", "published", "spec", "layout")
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


class CacheEntry(TypedDict):
    """One layer's key and value, as format 1 described them. attnc itself reads `states`."""

    layer: int
    kv_heads: int
    head_dim: int
    slots: int
    ring: bool
    reach: int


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


class Contract(TypedDict):
    """What a driver must know. A step may not split a run of `block_tokens` or the `prefix`.

    `session_options` are attributes or config entries of `onnxruntime.SessionOptions`.
    `batch_turns` says that a batch may send several tokens in more than one step, and `abilities`
    what genai can do. `experts` is there if the model has any.
    """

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
    states: list[StateEntry]
    session_options: dict[str, Any]
    kernels: list[KernelEntry]
    batch_turns: bool
    abilities: dict[str, bool]
    experts: NotRequired[bool]


class Tokens(TypedDict):
    bos: int | None
    pad: int
    stop: list[int]


class Weights(TypedDict):
    """A hub id and commit, or a folder's name, and a digest of all that decided the data file."""

    location: str
    revision: str | None
    fingerprint: str


class Adapter(TypedDict):
    """A hub id and its commit, or a folder's name. `sha256` is that of the adapter's tensors."""

    location: str
    revision: str | None
    sha256: str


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
    """`aliases` maps each output that must be bound to an input's buffer to that input.

    `files` lists what attnc wrote into the folder: it replaces those and no others. `graphs` has
    the SHA-256 of each graph file, and `data_sha256` that of the data file.
    `published` has the SHA-256 of each file that attnc leaves alone once it is edited.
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
    data_sha256: NotRequired[str]
    published: NotRequired[dict[str, str]]
    spec: NotRequired[Source]
    layout: NotRequired[Layout]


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
    if data.get("format") == 1:
        with suppress(KeyError, TypeError, AttributeError):  # it is then not whole
            _from_format_1(data)
    if not _whole(data):
        raise error(f"{path} is not a manifest that attnc wrote", hint="compile into a new folder")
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
    data["format"] = FORMAT


def _whole(data: dict[str, Any]) -> bool:
    def has(value: object, keys: frozenset[str]) -> bool:
        return isinstance(value, dict) and keys <= value.keys()

    return (
        has(data, Manifest.__required_keys__ - set(_OPTIONAL_KEYS))
        and isinstance(switchable := data.get("switchable_adapters", {}), dict)
        and all(has(entry, Adapter.__required_keys__) for entry in switchable.values())
        and ("adapter" not in data or has(data["adapter"], Adapter.__required_keys__))
        and isinstance(data.get("graphs", {}), dict)
        and has(data["contract"], Contract.__required_keys__ - {"experts"})
        and isinstance(data["contract"]["states"], list)
        and all(has(state, StateEntry.__required_keys__) for state in data["contract"]["states"])
        and has(data["tokens"], Tokens.__required_keys__)
        and has(data["requires"], Requires.__required_keys__)
        and (data["weights"] is None or has(data["weights"], Weights.__required_keys__))
        and isinstance(data["files"], list)
        and all(map(is_file_name, data["files"]))
        and isinstance(data.get("published", {}), dict)
        and has(source := data.get("spec", {"file": FILE, "options": {}}), Source.__required_keys__)
        and is_file_name(source["file"])
        and isinstance(source["options"], dict)
        and has(layout := data.get("layout", USUAL_LAYOUT), Layout.__required_keys__)
        and all(map(is_file_name, layout.values()))
    )
