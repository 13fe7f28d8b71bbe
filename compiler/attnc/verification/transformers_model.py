"""The reference that knows nothing of the spec: transformers, from the checkpoint's config.json."""

from __future__ import annotations

import functools
import inspect
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from attnc.diagnostics import error
from attnc.runtime.images import GRIDS
from attnc.runtime.libraries import reporting
from attnc.runtime.media import SAMPLES
from attnc.runtime.session import Array, MediaInputs
from attnc.textfiles import read_json
from attnc.verification.decoded import from_decoded
from attnc.verification.image_rules import ImageRule, visibility
from attnc.verification.inside import EMBEDDING, Inside
from attnc.verification.peft_model import with_adapter

_CONVENTIONS = tomllib.loads(Path(__file__).with_name("conventions.toml").read_text("utf-8"))
INPUT_NAMES: dict[str, str] = _CONVENTIONS["inputs"]
_OTHER_REFERENCE = "`--reference numpy` checks the compiler and the runtime without transformers"


def obstacle(checkpoint: Path, adapter: Path | None = None) -> str | None:
    """Why transformers cannot be the reference for a checkpoint, if it cannot."""
    if not (find_spec("torch") and find_spec("transformers")):
        return "transformers is not installed; `attnc[verify]` brings it"
    if adapter and not find_spec("peft"):
        return "PEFT is not installed; `attnc[verify]` brings it"
    if not (checkpoint / "config.json").is_file():
        return "the checkpoint has no config.json"
    from transformers.models.auto import modeling_auto as auto

    kind = read_json(checkpoint / "config.json").get("model_type")
    known = [
        *auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        *auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    ]
    return None if kind in known else f"transformers does not know the model type {kind!r}"


class TransformersModel:
    """Runs in f32 with no cache. It never runs a checkpoint's code or loads a pickle.

    The weights are loaded at the first call, by when the compiled model can have been let go.
    """

    def __init__(
        self, checkpoint: Path, rule: ImageRule | None = None, adapter: Path | None = None
    ) -> None:
        import transformers

        self._checkpoint, self._adapter = checkpoint, adapter
        self._model: Any = None
        self.version: str = transformers.__version__
        with quietly(), reporting(f"transformers cannot read {checkpoint}", _OTHER_REFERENCE):
            config = transformers.AutoConfig.from_pretrained(checkpoint, trust_remote_code=False)
        self._config, self._text = config, config.get_text_config()
        self.windows = _numbers(self._text, "window_keys")
        self.placeholders = _numbers(config, "placeholder_keys")
        self._block_tokens = _numbers(config, "block_keys")
        usual = _CONVENTIONS["image_rules"].get(config.model_type)
        holds = usual and all(getattr(self._text, k, None) == v for k, v in usual["when"].items())
        self.rule: ImageRule = rule or (usual["rule"] if holds else "causal")

    def __call__(self, ids: Sequence[int], media: MediaInputs | None, at: Sequence[int]) -> Array:
        return self._forward(ids, media, at, use_cache=False)[0]

    def inside(self, ids: Sequence[int], media: MediaInputs | None) -> Inside:
        import torch

        self._model = self._model or self._loaded()
        found, count = Inside(), self._text.num_hidden_layers
        lists = (m for m in self._model.get_decoder().modules() if type(m) is torch.nn.ModuleList)
        layers = next((each for each in lists if len(each) == count), None)
        if layers is None:
            raise error("transformers' model has no list of layers to compare")

        def see(index: int, *given: Any) -> None:
            rows = given[-1]
            found.add_output(index, (rows[0] if isinstance(rows, tuple) else rows).numpy())

        def see_input(_: Any, arguments: Any, named: Any) -> None:
            see(EMBEDDING, arguments or named["hidden_states"])

        with ExitStack() as hooks:
            hooks.enter_context(layers[0].register_forward_pre_hook(see_input, with_kwargs=True))
            for index, layer in enumerate(layers):
                hooks.enter_context(layer.register_forward_hook(functools.partial(see, index)))
            _, cache = self._forward(ids, media, [len(ids) - 1], use_cache=True)
        for index, layer in enumerate(getattr(cache, "layers", ())):
            if (keys := getattr(layer, "keys", None)) is not None and keys.numel():
                found.add_cache(index, keys[0].numpy(), layer.values[0].numpy())
        return found

    def _forward(
        self, ids: Sequence[int], media: MediaInputs | None, at: Sequence[int], use_cache: bool
    ) -> tuple[Array, Any]:
        """The logits, and the cache if one was asked for."""
        import torch

        model = self._model = self._model or self._loaded()
        failure = "transformers cannot run the scenarios that the compiled model took"
        with quietly(), reporting(failure, _OTHER_REFERENCE), torch.no_grad():
            inputs = {"input_ids": torch.tensor([list(ids)]), **_media_inputs(media or {})}
            if not media and set(ids) & set(self.placeholders):
                # A text decoder embeds a placeholder like any token. transformers would blank it.
                inputs = {"inputs_embeds": model.get_input_embeddings()(inputs["input_ids"])}
            if media and GRIDS in media:  # it counts positions from these, and masks causally
                is_image = inputs["input_ids"] == self._config.image_token_id
                inputs[_CONVENTIONS["token_types"]] = is_image.long()
            elif set(ids) & set(self._block_tokens):
                inputs["attention_mask"] = self._masks(ids)
            if "logits_to_keep" in inspect.signature(model.forward).parameters:
                inputs["logits_to_keep"], at = torch.tensor(at), range(len(at))
            result = model(**inputs, use_cache=use_cache)
        cache = next((part for part in result.values() if hasattr(part, "layers")), None)
        return np.asarray(result.logits[0, list(at)].numpy()), cache

    def _masks(self, ids: Sequence[int]) -> dict[str, Any]:
        import torch

        masks = visibility(self.rule, ids, self._block_tokens, min(self.windows, default=len(ids)))
        return {
            kind: torch.tensor(np.where(mask, np.float32(0), np.float32("-inf")))[None, None]
            for kind, mask in zip(("sliding_attention", "full_attention"), masks, strict=True)
        }

    def _loaded(self) -> Any:
        import transformers

        loader = transformers.AutoModelForCausalLM
        if self._config is not self._text:
            loader = transformers.AutoModelForImageTextToText
        eager = any(getattr(self._text, key, None) for key in _CONVENTIONS["eager_keys"])
        with (
            quietly(),
            reporting(f"transformers cannot load {self._checkpoint}", _OTHER_REFERENCE),
        ):
            model, found = from_decoded(
                loader,
                self._checkpoint,
                self._config,
                dtype="float32",
                attn_implementation="eager" if eager else None,
                trust_remote_code=False,
                output_loading_info=True,
            )
        if missing := sorted(found["missing_keys"]):
            raise error(
                f"transformers expects `{missing[0]}`, which {self._checkpoint} lacks",
                notes=["it would fill the gap with random numbers, and be no reference"],
                hint=_OTHER_REFERENCE,
            )
        return with_adapter(model, self._adapter) if self._adapter else model.eval()


def _numbers(config: Any, keys: str) -> tuple[int, ...]:
    values = (getattr(config, key, None) for key in _CONVENTIONS[keys])
    return tuple(dict.fromkeys(value for value in values if type(value) is int and value > 0))


def _media_inputs(media: MediaInputs) -> dict[str, Any]:
    import torch

    arrays = dict(media)
    if SAMPLES in media:
        arrays["audio_mask"] = np.ones(media[SAMPLES].shape[:2], bool)
    return {INPUT_NAMES[name]: torch.tensor(array) for name, array in arrays.items()}


@contextmanager
def quietly() -> Iterator[None]:
    from transformers.utils import logging

    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()
