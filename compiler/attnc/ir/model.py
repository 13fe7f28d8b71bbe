"""A checked spec: everything that planning needs, with no syntax left in it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from attnc.diagnostics import Diagnostic, Span
from attnc.ir import masks
from attnc.ir.attention import Group, Layer, PlainLayer
from attnc.ir.program import Program, Weight, weights_of
from attnc.ir.state import State
from attnc.options import FormRequest, Need
from attnc.targets.target import Target


@dataclass(frozen=True)
class Encoder:
    """Turns rows of `input_width` pixels or samples into features for the placeholder `token`.

    `processor` is the content of genai's preprocessing config file, as JSON data.
    """

    token: int
    input_width: int
    program: Program
    processor: Mapping[str, Any]


@dataclass(frozen=True)
class Media:
    genai_type: str
    image: Encoder
    audio: Encoder | None


@dataclass(frozen=True)
class Ignored:
    """Checkpoint tensors that match a glob pattern are left unused on purpose.

    A `note` is shown in the summary when the checkpoint has such tensors.
    """

    pattern: str
    note: str | None = None


@dataclass(frozen=True)
class Checkpoint:
    """A folder, or else a hub id. `base` is the folder that a relative `location` starts from."""

    location: str
    revision: str | None
    base: Path
    span: Span | None


@dataclass(frozen=True)
class Model:
    """`renames` are (prefix in a checkpoint, prefix in the program) for checkpoints that differ.

    `stop_tokens` add to the checkpoint's, and stand in for them when there is no checkpoint.
    """

    layers: tuple[Layer | PlainLayer, ...]
    decoder: Program
    media: Media | None
    positions: int | None
    checkpoint: Checkpoint | None
    stop_tokens: tuple[int, ...]
    ignored: tuple[Ignored, ...]
    renames: tuple[tuple[str, str], ...]
    span: Span  # of the word `model`
    # An adapter to merge, or several by name to switch between.
    adapter: Checkpoint | None = field(default=None, compare=False)
    switchable: tuple[tuple[str, Checkpoint], ...] = field(default=(), compare=False)
    # Once those have changed the decoder: the model as its spec states it.
    stated: Model | None = field(default=None, compare=False, repr=False)
    pad_token: int | None = None

    @property
    def attending(self) -> tuple[Layer, ...]:
        return tuple(layer for layer in self.layers if isinstance(layer, Layer))

    @property
    def groups(self) -> tuple[Group, ...]:
        """Empty if no layer attends."""
        return tuple(dict.fromkeys(layer.group for layer in self.attending))

    @property
    def vocab(self) -> int:
        return self.decoder.result.width

    @property
    def programs(self) -> tuple[Program, ...]:
        encoders = (self.media.image, self.media.audio) if self.media else ()
        return (self.decoder, *(encoder.program for encoder in encoders if encoder))

    @property
    def states(self) -> tuple[State, ...]:
        return tuple(state for tensor in self.decoder.tensors for state in tensor.op.states)

    @property
    def replaced_states(self) -> tuple[State, ...]:
        """Those of convolutions and recurrences."""
        return tuple(state for state in self.states if state.update == "replace")

    @property
    def blocks(self) -> tuple[masks.Blocks, ...]:
        """The kinds of block that any mask or bias uses."""
        return masks.blocks_of(*(e for group in self.groups for e in (group.mask, group.bias)))

    @property
    def weights(self) -> tuple[Weight, ...]:
        return weights_of(tensor for program in self.programs for tensor in program.tensors)


@dataclass(frozen=True)
class Cache:
    """The `cache` block, with overrides applied. A `capacity` of None leaves it to planning."""

    capacity: int | None = None
    form: FormRequest = "auto"
    needs: frozenset[Need] = frozenset()


@dataclass(frozen=True)
class Spec:
    """A spec as it reads for one target.

    `spans` locates the values that came from the file and not from an override, by field name:
    `capacity`, `form`, `needs`, `positions`, and the chosen target's fields.
    """

    path: Path
    model: Model
    cache: Cache
    target: Target
    target_names: tuple[str, ...]
    features: Mapping[str, bool]
    warnings: tuple[Diagnostic, ...]
    spans: Mapping[str, Span] = field(repr=False)
