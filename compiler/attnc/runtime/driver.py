"""Runs a model folder on plain onnxruntime."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from attnc import manifest
from attnc.backends.registry import HOST
from attnc.diagnostics import did_you_mean, error
from attnc.options import StrPath
from attnc.runtime import binding, images
from attnc.runtime.binding import Buffer, LoadedGraph
from attnc.runtime.caches import States
from attnc.runtime.libraries import onnxruntime
from attnc.runtime.media import SAMPLES, checked_media
from attnc.runtime.positions import Positions
from attnc.runtime.sequences import SequenceState, rules_of
from attnc.runtime.session import (
    Array,
    Floats,
    MediaInputs,
    Rows,
    chosen_adapter,
    chosen_length,
    chosen_provider,
    require_kernels,
    require_weights,
    whole_number,
)


class Driver:
    """A compiled model and the cache of one batch of sequences, on plain onnxruntime.

    ```python
    driver = attnc.Driver("build/model")
    logits = driver.step([[1, 2, 3]])
    logits = driver.step([[int(logits[0].argmax())]])
    ```

    `max_length` is the most tokens in a row, by default the model's capacity. `provider` is `cpu`
    or `cuda`, by default the one compiled for. `session_options` is an
    `onnxruntime.SessionOptions` for the decoder, used as it is. `adapter` names one of the folder's
    switchable adapters. Every refusal is an `AttncError`.

    Every graph is loaded at once, so later changes to the folder do not reach the driver. Calls
    from several threads take turns.
    """

    def __init__(
        self,
        folder: StrPath,
        *,
        batch: int = 1,
        max_length: int | str | None = None,
        provider: str | None = None,
        threads: int | None = None,
        session_options: Any = None,
        adapter: str | None = None,
    ) -> None:
        if not isinstance(folder, str | os.PathLike):
            raise error(f"`folder` must be a path, not {folder!r}")
        if not isinstance(session_options, onnxruntime().SessionOptions | None):
            raise error("`session_options` must be an `onnxruntime.SessionOptions`")
        self._turn = threading.Lock()
        self._folder = Path(folder)
        self._manifest = manifest.read(self._folder)
        self._contract = contract = self._manifest["contract"]
        require_weights(self._folder, self._manifest)
        self._provider = chosen_provider(provider, contract["provider"])
        require_kernels(self._folder, self._manifest, self._provider)
        self._threads = None if threads is None else whole_number("threads", threads, least=0)
        room = chosen_length(max_length, contract["capacity"])
        self._rules = rules_of(contract, room, wrapped_rewinds=True)
        self._decoder = self._load(manifest.layout_of(self._manifest)["graph"], session_options)
        if adapter is not None:
            self._decoder.use_adapter(chosen_adapter(adapter, self._folder, self._manifest))
        self._media_graphs = {name: self._load(name) for name in _media_files(contract["media"])}
        if manifest.read(self._folder) != self._manifest:
            raise error(f"{folder} was compiled again while it was loading", hint="open it again")
        self._outputs: dict[str, Floats] = {}
        self._start(batch)

    @property
    def lengths(self) -> tuple[int, ...]:
        """How many tokens each row holds."""
        return self._sequences.lengths

    @property
    def caches(self) -> dict[str, Any]:
        """The `onnxruntime.OrtValue` behind each `past_key_values` input."""
        return {name: buffer.value for name, buffer in self._states.past.items()}

    @property
    def session(self) -> Any:
        """The decoder's `onnxruntime.InferenceSession`."""
        return self._decoder.session

    def step(self, rows: Rows, media: MediaInputs | None = None) -> Floats:
        """Append one or more tokens to each row. Gives [batch, vocab]: each last token's logits.

        `media` holds the arrays for this step's placeholder tokens, in row order: `pixel_values`,
        with `pixel_position_ids` or `image_grid_thw` if the encoder takes one, and `audio_embeds`.
        A refused step changes nothing.
        """
        with self._turn:
            return self._step(rows, media)

    def output(self, name: str) -> Floats:
        """The last step's whole `logits` or `scores.N` output, padding included."""
        outputs = self._outputs  # a step replaces them all at once
        if not isinstance(name, str) or name not in outputs:
            known = f"it gave {', '.join(outputs)}" if outputs else "run a step first"
            hint = did_you_mean(str(name), outputs) or known
            raise error(f"the last step gave no output `{name}`", hint=hint)
        return outputs[name]

    def rewind(self, length: int | Sequence[int] | Array) -> None:
        """Keep the first `length` tokens of every row, or a list's length for each row.

        Refused if a ring has dropped keys that the next token needs, if it would cut a block, or
        if the model has a recurrent state and a row would be neither kept whole nor emptied.
        """
        with self._turn:
            self._sequences.rewind(length)
            self._states.cut(self.lengths)

    def reset(self, batch: int | None = None) -> None:
        """Start again with new, empty caches, and with another number of rows if one is given."""
        with self._turn:
            self._start(len(self.lengths) if batch is None else batch)

    def _step(self, rows: Rows, media: MediaInputs | None) -> Floats:
        step = self._sequences.checked(rows)
        given = checked_media(media, step, self._contract["media"])
        entry = self._contract["media"]
        pictures = images.split(given, entry) if entry else []
        if pictures and self._axes and len(step) > 1 and self._contract["io"] == "genai":
            hint = "send one row at a time, or compile with `--io explicit`"
            raise error("this model takes a batch only of text, as genai does", hint=hint)
        counts = [len(row) for row in step]
        width = max(counts)
        pad = self._manifest["tokens"]["pad"]
        ids = np.array([row + [pad] * (width - len(row)) for row in step], np.int64)
        mask = self._states.mask(self.lengths, counts)
        inputs: dict[str, Array | Buffer] = {
            "input_ids": ids,
            "attention_mask": mask,
            **self._positions(counts),
            **self._embedded(ids, given, pictures),
            **self._states.past,
            **self._states.blank,
        }
        if self._axes:
            inputs["position_ids"] = self._axes.of_step(self.lengths, step, pictures)
        present = self._states.present(width)
        names = ["logits", *self._contract["scores"]]

        self._sequences.begin(width)
        values = self._decoder.run(inputs, names, present)
        self._states.keep(mask)
        self._sequences.finish(step)

        self._outputs = dict(zip(names, map(binding.as_floats, values), strict=True))
        last = np.array(counts) - 1 if self._contract["logits"] == "all" else 0
        return np.asarray(self._outputs["logits"][np.arange(len(step)), last])

    def _start(self, batch: int) -> None:
        sequences = SequenceState(self._rules, batch)
        shapes, room = self._decoder.inputs, self._rules.max_length
        self._states = States(self._contract, shapes, len(sequences.tokens), room, self._provider)
        self._sequences = sequences
        self._axes = None
        if (entry := self._contract["media"]) and images.described(entry)["spatial"]:
            self._axes = Positions(len(sequences.tokens), entry["image_token"])
        self._outputs = {}

    def _load(self, name: str, options: Any = None) -> LoadedGraph:
        oldest = self._manifest["requires"]["onnxruntime"]
        hint = f"it needs ONNX Runtime {oldest} or later, on {self._contract['provider']}"
        options = options or binding.session_options(
            self._threads, self._contract["session_options"]
        )
        media = self._contract["media"]
        on_host = name == "embedding.onnx" and media and media.get("host_embedding")
        provider = HOST.provider if on_host else self._provider
        return LoadedGraph(self._folder / name, provider, options, hint)

    def _positions(self, counts: Sequence[int]) -> dict[str, Array]:
        """The inputs that `--io explicit` has in place of the mask."""
        starts = np.array(self.lengths, np.int64)
        return {
            "write_indices": starts,
            "nonpad_kv_seqlen": starts + counts,
            "position_ids": starts[:, None] + np.arange(max(counts)),
        }

    def _embedded(
        self, ids: Array, media: MediaInputs, pictures: Sequence[images.Image]
    ) -> dict[str, Buffer]:
        entry = self._contract["media"]
        if entry is None:
            return {}
        hidden, dtype = entry["hidden"], self._contract["dtype"]
        inputs: dict[str, Array | Buffer] = {"input_ids": ids}
        for file, calls, features in (
            ("vision.onnx", [image.inputs for image in pictures], "image_features"),
            ("audio.onnx", [media] if SAMPLES in media else [], "audio_features"),
        ):
            parts = [self._media_graphs[file].run(call, [features])[0] for call in calls]
            inputs[features] = binding.joined(parts, hidden, dtype)
        [value] = self._media_graphs["embedding.onnx"].run(inputs, ["inputs_embeds"])
        return {"inputs_embeds": Buffer(value, (*ids.shape, hidden), dtype, HOST.provider)}


def _media_files(media: manifest.MediaEntry | None) -> list[str]:
    if media is None:
        return []
    audio = [] if media["audio_token"] is None else ["audio.onnx"]
    return ["embedding.onnx", "vision.onnx", *audio]
