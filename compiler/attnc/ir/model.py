"""A checked spec: everything that planning needs, with no syntax left in it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from attnc.diagnostics import Diagnostic, Span
from attnc.ir import masks, patches
from attnc.ir.attention import Group, Layer, PlainLayer
from attnc.ir.kept import Kept
from attnc.ir.program import Program, Weight, weights_of
from attnc.ir.state import State, joined
from attnc.options import FormRequest, Need
from attnc.targets.target import Target


@dataclass(frozen=True)
class Encoder:
    """Turns rows of `input_width` pixels or samples into features for the placeholder `token`.

    `processor` is the content of genai's preprocessing config file, as JSON data. A `marker` is
    what a prompt holds for one image, if that is not the placeholder alone. The result is `levels`
    tensors side by side, which enter the decoder at different depths.
    """

    token: int
    input_width: int
    program: Program
    processor: Mapping[str, Any]
    layout: patches.Layout = patches.PatchList()  # noqa: RUF009
    marker: tuple[int, ...] = ()
    levels: int = 1

    @property
    def merge(self) -> int:
        """The patches on a side of one token."""
        return patches.sides(self.program)[self.program.result]

    @property
    def mixes_patches(self) -> bool:
        """Whether it must be given one image at a time."""
        return any(isinstance(t.op, patches.AcrossPatches) for t in self.program.tensors)

    @property
    def groups(self) -> tuple[Group, ...]:
        ops = (tensor.op for tensor in self.program.tensors)
        return tuple(dict.fromkeys(op.group for op in ops if isinstance(op, patches.AttendPatches)))


@dataclass(frozen=True)
class Media:
    genai_type: str
    image: Encoder
    audio: Encoder | None
    renames: tuple[tuple[str, str], ...] = field(default=(), compare=False)  # the model has them

    @property
    def encoders(self) -> tuple[Encoder, ...]:
        return (self.image, self.audio) if self.audio else (self.image,)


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
    A `*` that starts both stands for any beginning.

    `stop_tokens` add to the checkpoint's, and stand in for them when there is no checkpoint.
    `refused` are the placeholders of media that the model does not take.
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
    # The checkpoint's own integers that the build holds, by their weights' names.
    kept: Mapping[str, Kept] = field(default_factory=dict, compare=False, repr=False)
    refused: tuple[int, ...] = ()
    no_f16: str | None = field(default=None, compare=False)  # why f16 arithmetic is unsafe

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
        return (self.decoder, *(encoder.program for encoder in self.encoders))

    @property
    def encoders(self) -> tuple[Encoder, ...]:
        return self.media.encoders if self.media else ()

    @property
    def spatial(self) -> bool:
        """Whether an image's tokens rotate by row and column, so that a position is not a slot."""
        return bool(self.media) and any(group.rope and group.rope.axes for group in self.groups)

    @property
    def states(self) -> tuple[State, ...]:
        return joined(state for tensor in self.decoder.tensors for state in tensor.op.states)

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
