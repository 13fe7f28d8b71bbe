"""Any genai model folder behind the driver's interface, steered clear of genai's traps."""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from attnc import manifest
from attnc.backends.registry import BACKENDS
from attnc.diagnostics import error
from attnc.options import StrPath
from attnc.runtime import images
from attnc.runtime.libraries import genai, reporting
from attnc.runtime.media import SAMPLES, checked_media, marker_tokens
from attnc.runtime.sequences import Ring, Rules, SequenceState, rules_of
from attnc.runtime.session import (
    Floats,
    MediaInputs,
    Rows,
    chosen_adapter,
    chosen_length,
    chosen_provider,
    require_kernels,
    require_weights,
)
from attnc.textfiles import read_json

CONFIG = "genai_config.json"
_USE_THE_DRIVER = "use `attnc.Driver`, which can"
_GREEDY = {"do_sample": False, "num_beams": 1, "min_length": 0, "repetition_penalty": 1.0}


class GenaiSession:
    """Stock onnxruntime-genai, with the tokens chosen by the caller. See `Driver`.

    Every step ends by fetching its logits. Otherwise genai would leave the last token unrun, and
    the next append would skip it. `session_options` go into the config's entry of that name.
    """

    def __init__(
        self,
        folder: StrPath,
        *,
        batch: int = 1,
        max_length: int | str | None = None,
        provider: str | None = None,
        threads: int | None = None,
        session_options: dict[str, Any] | None = None,
        adapter: str | None = None,
    ) -> None:
        self.folder = folder = Path(folder)
        described = manifest.read(folder) if (folder / manifest.FILE).exists() else None
        self.contract = described["contract"] if described else None
        self.config = read_config(folder)
        model = self.config["model"]
        self.pad: int = model.get("pad_token_id", 0)
        self.stop = frozenset(np.atleast_1d(model.get("eos_token_id", [])).tolist())
        self.max_length = self._most_length = chosen_length(max_length, model["context_length"])
        if described:
            require_weights(folder, described)
        compiled_for = self.contract["provider"] if self.contract else None
        self._provider = chosen_provider(provider, compiled_for or "cpu")
        hint = None
        if described:
            require_kernels(folder, described, self._provider)
            self._rules = rules_of(described["contract"], self.max_length, wrapped_rewinds=False)
            hint = "it needs onnxruntime {onnxruntime} and onnxruntime-genai {genai}, or later"
            hint = hint.format_map(described["requires"])
        else:
            window = model["decoder"].get("sliding_window", {}).get("window_size")
            rings = (Ring(window, self.max_length),) if window else ()
            self._rules = Rules(model["vocab_size"], self.max_length, rings)

        options = {"log_severity_level": 4} | ({"intra_op_num_threads": threads} if threads else {})
        with reporting(f"onnxruntime-genai {genai().__version__} cannot load {folder}", hint):
            config = genai().Config(str(folder))
            if provider and self._provider != compiled_for:
                _set_provider(config, self._provider)
            overlay = {"session_options": options | (session_options or {})}
            config.overlay(json.dumps({"model": {"decoder": overlay}}))
            self.model = genai().Model(config)
        self._adapter: tuple[Any, str] | None = None
        if adapter is not None:
            file = chosen_adapter(adapter, folder, described)
            with reporting(f"onnxruntime-genai cannot load {file}"):
                self._adapter = genai().Adapters(self.model), adapter
                self._adapter[0].load(str(file), adapter)
        self._generator: Any = None
        self._grows = not self.config.get("search", {}).get("past_present_share_buffer")
        self._rewound: int | None = None  # a rewind that waits for the next step
        self._start(batch)

    @property
    def lengths(self) -> tuple[int, ...]:
        return self._sequences.lengths

    @property
    def special_tokens(self) -> frozenset[int]:
        """The ids that plain text must avoid."""
        markers = marker_tokens(self.contract) if self.contract else frozenset()
        return markers | self.stop | {self.pad}

    def step(self, rows: Rows, media: MediaInputs | None = None) -> Floats:
        step = self._sequences.checked(rows)
        entry = self.contract["media"] if self.contract else None
        given = checked_media(media, step, entry)
        self._check(step, given)
        width = max(map(len, step))
        self._sequences.begin(width)
        self._failed = True  # genai counts the tokens before it runs them
        with reporting("the model refused the step"):
            generator = self.generator()
            if given and entry:
                self._inputs = _named_tensors(step, given, entry)  # genai borrows their memory
                generator.set_inputs(self._inputs[0])
            elif len(step) > 1 and self.lengths[0]:
                self._force([row[0] for row in step])
            else:
                padded = [row + [self.pad] * (width - len(row)) for row in step]
                generator.append_tokens(np.array(padded, np.int32))
            logits = generator.get_logits()
            if len(step) == 1 and step[0][-1] == self.pad:
                logits = self.output("logits")  # genai took the last token for padding
        self._failed = False
        self._sequences.finish(step)
        return np.array(logits[:, -1], np.float32)

    def output(self, name: str) -> Floats:
        if self._generator is None:
            raise error(f"the last step gave no output `{name}`", hint="run a step first")
        with reporting(f"the last step gave no output `{name}`"):
            return np.array(self._generator.get_output(name), np.float32)

    def rewind(self, length: int) -> None:
        if length == 0:
            self.reset()  # a used generator would not encode media again
            return
        if len(self.lengths) > 1:
            raise error("onnxruntime-genai cannot rewind a batch", hint=_USE_THE_DRIVER)
        media = self.contract["media"] if self.contract else None
        dropped = self._sequences.tokens[0][length:]
        if media and images.described(media)["spatial"] and media["image_token"] in dropped:
            message = "onnxruntime-genai would go on counting positions as if the image were there"
            raise error(message, hint=f"rewind to 0, or {_USE_THE_DRIVER}")
        if dropped and self._grows and self.contract and not self.contract["abilities"]["rewind"]:
            raise error("onnxruntime-genai cannot rewind this cache", hint=_USE_THE_DRIVER)
        # Refuse here first: genai's own refusal comes after it has cut the sequence.
        self._sequences.rewind(length)
        if not dropped:
            return
        if self._grows:  # genai corrupts such a cache if it is rewound twice in a row
            self._rewound = length
        else:
            self._rewind(length)

    def _rewind(self, length: int) -> None:
        failed, self._failed, self._rewound = self._failed, True, None
        with reporting("onnxruntime-genai refused the rewind", _USE_THE_DRIVER):
            self._generator.rewind_to(length)
        self._failed = failed

    def reset(self, batch: int | None = None) -> None:
        self._start(len(self.lengths) if batch is None else batch)

    def shorten(self, max_length: int) -> None:
        """Start again with this much room, since genai allocates all of it at once."""
        aligned = BACKENDS[self._provider].aligned(max_length)
        self.max_length = min(aligned, self._most_length)
        self._rules = replace(self._rules, max_length=self.max_length)
        self.reset()

    def generator(self) -> Any:
        """The `Generator`. The first call after a reset allocates the caches."""
        if self._generator is None:
            with reporting(f"onnxruntime-genai cannot allocate {self.max_length} tokens of cache"):
                params = genai().GeneratorParams(self.model)
                least = manifest.least_allocation(self.contract) if self.contract else 0
                size = {"max_length": max(self.max_length, least), "batch_size": len(self.lengths)}
                params.set_search_options(**size, **_GREEDY)
                self._generator = genai().Generator(self.model, params)
                if self._adapter:
                    self._generator.set_active_adapter(*self._adapter)
        if self._rewound:
            self._rewind(self._rewound)
        return self._generator

    def _start(self, batch: int) -> None:
        self._sequences = SequenceState(self._rules, batch)
        self._generator = self._rewound = None
        self._failed = False

    def _force(self, tokens: list[int]) -> None:
        """A batch can append only once, so its later tokens must be made to win the search."""
        logits = np.zeros((len(tokens), 1, self._rules.vocab), np.float32)
        logits[np.arange(len(tokens)), 0, tokens] = 1
        self._generator.set_logits(logits)
        self._generator.generate_next_token()

    def _check(self, step: list[list[int]], media: MediaInputs) -> None:
        started = self.lengths[0] > 0
        if self._failed:
            raise error("a step failed, and genai cannot undo it", hint="call `reset()`")
        if media and started:
            raise error(
                "onnxruntime-genai encodes images and audio only in the first turn",
                hint="send the whole conversation to a new generator, or use `attnc.Driver`",
            )
        if len(step) == 1:
            return
        if media:
            raise error("onnxruntime-genai cannot batch images or audio", hint=_USE_THE_DRIVER)
        if not started and any(self.pad in row for row in step):
            raise error(
                f"onnxruntime-genai cannot tell token {self.pad} in a batch from padding",
                hint=_USE_THE_DRIVER,
            )
        if started and any(len(row) > 1 or row[0] in self.stop for row in step):
            raise error(
                "onnxruntime-genai cannot continue a batch with several tokens or a stop token",
                hint=_USE_THE_DRIVER,
            )


def read_config(folder: Path) -> dict[str, Any]:
    if not (folder / CONFIG).is_file():
        hint = "name a folder that `attnc compile` or the genai model builder wrote"
        if (folder / manifest.FILE).is_file():
            hint = "genai cannot drive `--io explicit`: use `attnc.Driver`, or compile without it"
        raise error(f"{folder} has no {CONFIG}", hint=manifest.inner_models(folder) or hint)
    config = read_json(folder / CONFIG)
    model = config.get("model")
    for key, kind in (("vocab_size", int), ("context_length", int), ("decoder", dict)):
        if not isinstance(model, dict) or not isinstance(model.get(key), kind):
            raise error(f"{folder / CONFIG} has no usable `model.{key}`")
    return config


def _set_provider(config: Any, provider: str) -> None:
    config.clear_providers()
    if provider != "cpu":
        config.append_provider(provider)


def _named_tensors(
    step: Rows, media: MediaInputs, entry: manifest.MediaEntry
) -> tuple[Any, MediaInputs]:
    arrays = {"input_ids": np.array(step, np.int32), **media}
    if counts := [image.tokens for image in images.split(media, entry)]:
        kind = images.described(entry)["inputs"]
        # genai adds these up, and gives whole images that many tokens each.
        counts = {"list": counts, "grid": [sum(counts)], "whole": counts[:1]}[kind]
        arrays["num_image_tokens"] = np.array(counts, np.int64)
    if SAMPLES in media:
        arrays["audio_sizes"] = np.array([media[SAMPLES].shape[1]], np.int64)
    tensors = genai().NamedTensors()
    for name, array in arrays.items():
        tensors[name] = array
    return tensors, arrays
