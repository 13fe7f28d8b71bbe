"""Reads a PEFT LoRA adapter's folder, and refuses by name whatever is not plain LoRA."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from attnc.checkpoints.shards import FLOATS, INDEX, NO_PICKLES, PICKLES, SINGLE, Entry, read_header
from attnc.diagnostics import AttncError, Diagnostic, error
from attnc.textfiles import read_json

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"

_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")
# PEFT's wrappers keep a module's own tensors under these names.
_WRAPPED = re.compile(r"\.(base_layer|modules_to_save|original_module)(?=\.|$)")
# Any other key must be empty or false, so that a method newer than attnc is refused too.
_KNOWN_KEYS = (
    *("peft_type", "peft_version", "task_type", "base_model_name_or_path", "revision"),
    *("r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora", "init_lora_weights"),
    # The tensors show what these did.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
    *("modules_to_save", "target_parameters", "fan_in_fan_out"),
    *("ensure_weight_tying", "modules_to_tie", "target_modules_to_tie"),
    # These do not change what a trained adapter computes.
    *("auto_mapping", "inference_mode", "lora_dropout", "eva_config", "runtime_config"),
    *("megatron_core", "qalora_group_size"),
)
# The other ways to start training also change the base's weights.
_PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal")
_METHODS = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "alora_invocation_tokens": "activated LoRA",
    "layer_replication": "replicated layers",
    "lora_bias": "a bias in LoRA's B",
    "trainable_token_indices": "trainable tokens",
}
OTHER_BASE = "check that the adapter was trained on this model"
_MERGE_FIRST = "merge it with PEFT's `merge_and_unload()`, save that, and compile it as `--weights`"


@dataclass(frozen=True, eq=False)
class Factors:
    """A module's change is `scale * b @ a`, as [out, in]. An embedding's inputs are its tokens."""

    a: Entry
    b: Entry
    scale: float
    embedding: bool

    @property
    def shape(self) -> tuple[int, int]:
        return self.b.shape[0], self.a.shape[1]


@dataclass(frozen=True)
class Adapter:
    """Names are as transformers has them in memory: a module's in `pairs`, a tensor's in `saved`.

    `originals` are what a tensor was before training copied it. `copied` has the endings of the
    modules that were trained as copies, and `parameters` those of the tensors that were adapted
    without a module of their own.
    """

    folder: Path
    config: Mapping[str, Any]
    pairs: Mapping[str, Mapping[str, Entry]]
    saved: Mapping[str, Entry]
    originals: Mapping[str, Entry]
    copied: tuple[str, ...]
    parameters: tuple[str, ...]

    @property
    def takes_stacks_as_transposed(self) -> bool:
        """PEFT took every stack of experts for [experts, in, out], until its release 0.19."""
        return str(self.config.get("peft_version", "0.18.")).startswith("0.18.")

    def targets(self, parameter: str) -> bool:
        return any(f".{parameter}".endswith(f".{ending}") for ending in self.parameters)

    def factors(self, module: str, name: str, experts: int = 1) -> Factors:
        """Those that change the tensor `name`. A stack's have the ranks of all its `experts`."""
        pair, path = self.pairs[module], self.folder / CONFIG
        a, b, key = pair["A"], pair["B"], name if self.targets(name) else module
        rank = _setting(self.config, "r", "rank_pattern", key, path)
        alpha = _setting(self.config, "lora_alpha", "alpha_pattern", key, path)
        if (len(a.shape), len(b.shape)) != (2, 2):
            message = f"attnc does not support LoRA on the convolution `{module}`"
            raise error(message, hint=_MERGE_FIRST)
        if not 0 < rank * experts == a.shape[0] == b.shape[1]:
            raise error(
                f"{path} gives `{key}` the rank {rank}, "
                f"but its A is {list(a.shape)} and its B is {list(b.shape)}",
                hint="the config and the tensors come from different saves",
            )
        scale = alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)
        return Factors(a, b, scale, embedding=".lora_embedding_" in a.name)

    def shared(self, name: str) -> Entry | None:
        """What a tensor that is tied to this one has become, if it has changed."""
        copied = name.rpartition(".")[0].endswith(self.copied)
        return (self.originals if copied else self.saved).get(name)


def is_adapter(folder: Path) -> bool:
    """Whether the folder holds an adapter and no whole model."""
    return (folder / CONFIG).is_file() and not any((folder / n).exists() for n in (SINGLE, INDEX))


def base_of(folder: Path) -> tuple[str | None, str | None]:
    """The location and the revision of the model that an adapter was trained on."""
    config = _config(folder)
    base, revision = config.get("base_model_name_or_path"), config.get("revision")
    return (
        base if isinstance(base, str) and base and "\0" not in base else None,
        revision if isinstance(revision, str) and revision else None,
    )


def read_adapter(folder: Path) -> Adapter:
    config = _config(folder)
    if refusals := [*_unsupported(config, folder / CONFIG)]:
        raise AttncError(*refusals)
    if not (folder / WEIGHTS).is_file():
        pickled = any(file.suffix in PICKLES for file in folder.glob("adapter_model.*"))
        raise error(f"{folder} has no {WEIGHTS}", hint=NO_PICKLES if pickled else None)

    halves: dict[str, dict[str, Entry]] = defaultdict(dict)
    saved: dict[str, Entry] = {}
    originals: dict[str, Entry] = {}
    for key, entry in sorted(read_header(folder / WEIGHTS).items()):
        name = key.removeprefix(_PREFIX)
        if entry.dtype not in FLOATS:
            raise error(f"`{key}` is stored as {entry.dtype}, and attnc reads F32, F16 and BF16")
        if match := _FACTOR.fullmatch(name):
            halves[match[1]][match[2] or match[3]] = entry
        elif ".lora_" in name:
            raise error(f"the adapter's tensor `{key}` is not plain LoRA", hint=_MERGE_FIRST)
        else:
            (originals if ".original_module." in name else saved)[unwrapped(name)] = entry
    if not (halves or saved):
        raise error(f"{folder / WEIGHTS} holds no tensors", hint="save the adapter again")
    for module, pair in halves.items():
        if missing := {"A", "B"} - pair.keys():
            raise error(f"the adapter has no {min(missing)} for `{module}`", hint="save it again")
    copied = _names(config, "modules_to_save", folder)
    parameters = _names(config, "target_parameters", folder)
    return Adapter(folder, config, dict(halves), originals | saved, originals, copied, parameters)


def unwrapped(name: str) -> str:
    """Without the parts that PEFT's wrappers add."""
    return _WRAPPED.sub("", name)


def _names(config: Mapping[str, Any], key: str, folder: Path) -> tuple[str, ...]:
    names = config.get(key) or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise error(f"`{key}` in {folder / CONFIG} is not a list of names")
    return tuple(names)


def _config(folder: Path) -> dict[str, Any]:
    if not (folder / CONFIG).is_file():
        inner = sorted(str(path.parent) for path in folder.glob(f"*/{CONFIG}"))
        hint = "name the folder that PEFT's `save_pretrained` wrote"
        if inner:
            hint = f"name one adapter, such as {inner[-1]}"
        elif (folder / "config.json").is_file():
            hint = "this is a whole model, so give it as `--weights`"
        raise error(f"{folder} is not a PEFT adapter: it has no {CONFIG}", hint=hint)
    return read_json(folder / CONFIG)


def _unsupported(config: Mapping[str, Any], path: Path) -> Iterator[Diagnostic]:
    def refusal(what: str, key: str, hint: str = _MERGE_FIRST) -> Diagnostic:
        note = f"{path} has `{key}` = {config.get(key)!r:.80}"
        return Diagnostic(f"attnc does not support {what}", None, hint, (note,))

    if config.get("peft_type") != "LORA":
        yield refusal(f"{config.get('peft_type') or 'untyped'} adapters, only LoRA", "peft_type")
        return
    if (task := config.get("task_type")) not in (None, "CAUSAL_LM"):
        yield refusal(f"adapters for {task}", "task_type", "attnc compiles models that generate")
    if (start := config.get("init_lora_weights")) not in _PLAIN_STARTS:
        hint = "save it as plain LoRA, with PEFT's `path_initial_model_for_weight_conversion`"
        what = f"adapters that began with `{start}`, which changes the base's weights"
        yield refusal(what, "init_lora_weights", hint)
    for key, value in config.items():
        if value and key not in _KNOWN_KEYS:
            yield refusal(_METHODS.get(key, f"adapters with `{key}`"), key)


def _setting(
    config: Mapping[str, Any], key: str, by_pattern: str, module: str, path: Path
) -> float:
    """The value of the first pattern that ends the module's name, or else the usual one."""
    patterns = config.get(by_pattern) or {}
    try:
        own = [value for p, value in patterns.items() if re.match(rf"(.*\.)?({p})$", module)]
    except (re.error, AttributeError):
        raise error(f"`{by_pattern}` in {path} does not map patterns to numbers") from None
    value = own[0] if own else config.get(key, 8)  # PEFT's default for both
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 2**63:
        raise error(f"`{by_pattern if own else key}` in {path} has {value!r:.80}, not a number")
    return value
