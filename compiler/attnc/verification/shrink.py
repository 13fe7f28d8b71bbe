"""A spec's structure at a small size, with a random checkpoint in which every mistake shows."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from attnc.checkpoints.formats import mxfp4
from attnc.diagnostics import error
from attnc.ir import masks
from attnc.ir import program as ops
from attnc.ir.experts import Experts, Stack
from attnc.ir.head_linear import HeadLinear
from attnc.ir.model import Checkpoint, Encoder, Model
from attnc.ir.patches import AttendPatches
from attnc.ir.program import Tensor, Weight
from attnc.ir.recurrent import Convolve, Recur
from attnc.ir.remasking import with_runs
from attnc.runtime.session import Array

_MOST_WEIGHTS = 100_000_000
_LOGIT_SPREAD = 2.0
_SCORE_SPREAD = 1.0
_HYBRID_BRANCH_GAIN = 0.05
_SLOW_DECAY = (-1.0, 0.5)  # of a decay's logarithm and bias, so that a state outlasts a step


def with_random_checkpoint(model: Model, folder: Path, *, on_grid: bool) -> Model:
    """A model that was loaded shrunk, with its token ids moved into its vocabulary, and weights.

    Weights `on_grid` take 16 evenly spaced values, so that quantising them loses almost nothing.
    """
    count = sum(math.prod(weight.shape) for weight in model.weights)
    if count > _MOST_WEIGHTS:
        raise error(
            f"the shrunk model still has {count:,} weights, and the limit is {_MOST_WEIGHTS:,}",
            model.span,
            "mark its vocabulary and widths as in `size(hidden, small = 64)`",
        )
    model = _with_small_ids(model)
    folder.mkdir()
    random = np.random.default_rng(0)
    arrays = {
        weight.name: np.asarray(mean + spread * _noise(random, weight, on_grid), np.float32)
        for weight, (mean, spread) in _distributions(model).items()
    }
    for tensor in (tensor for program in model.programs for tensor in program.tensors):
        if isinstance(tensor.op, Experts) and tensor.op.mxfp4:
            for stack in (tensor.op.up, tensor.op.down):
                arrays[stack.weight.name] = _mxfp4_noise(random, stack)
    save_file(arrays, folder / "model.safetensors")
    return replace(model, checkpoint=Checkpoint(str(folder), None, folder, None))


def _with_small_ids(model: Model) -> Model:
    of_media = (token for encoder in model.encoders for token in (encoder.token, *encoder.marker))
    blocks = masks.blocks_of(*(node for g in model.groups for node in (g.mask, g.bias)))
    in_blocks = (t for block in blocks if isinstance(block, masks.Runs) for t in block.tokens)
    special = sorted({*in_blocks, *of_media, *model.refused, *model.stop_tokens})
    small = {token: 1 + index % (model.vocab - 1) for index, token in enumerate(special)}

    def renumbered(runs: masks.Runs) -> masks.Predicate:
        return masks.SameBlock(masks.Runs(tuple(small[token] for token in runs.tokens)))

    def moved(encoder: Encoder) -> Encoder:
        marker = tuple(small[token] for token in encoder.marker)
        return replace(encoder, token=small[encoder.token], marker=marker)

    media = model.media and replace(
        model.media,
        image=moved(model.media.image),
        audio=model.media.audio and moved(model.media.audio),
    )
    stop_tokens = tuple(small[token] for token in model.stop_tokens)
    refused = tuple(small[token] for token in model.refused)
    tokens = replace(model, stop_tokens=stop_tokens, pad_token=None, refused=refused)
    return replace(with_runs(tokens, renumbered), media=media)


def _distributions(model: Model) -> dict[Weight, tuple[float, float]]:
    """Each weight's mean and spread, chosen from its use so that activations stay near 1.

    Scores must not be much larger: a deep model with sharp attention amplifies rounding errors.
    """
    tensors = [tensor for program in model.programs for tensor in program.tensors]
    gains: dict[Tensor, float] = {}
    for tensor in tensors:
        if isinstance(op := tensor.op, ops.Attend | AttendPatches):
            group = op.layer.group if isinstance(op, ops.Attend) else op.group
            natural = abs(group.scale) * math.sqrt(group.head_dim) or 1.0
            gains |= dict.fromkeys(tensor.inputs[:2], math.sqrt(_SCORE_SPREAD / natural))
    head = next((t for t in model.decoder.tensors[::-1] if isinstance(t.op, ops.Linear)), None)
    if head and model.replaced_states:
        # Gated layers amplify rounding errors too, unless each adds little to the residual stream.
        for tensor in tensors:
            writes = isinstance(tensor.op, ops.Linear) and tensor.width == head.inputs[0].width
            if writes and not isinstance(tensor.inputs[0].op, ops.Norm):
                gains[tensor] = _HYBRID_BRANCH_GAIN

    found: dict[Weight, tuple[float, float]] = {}
    for tensor in tensors:
        gain = _LOGIT_SPREAD if tensor is head else gains.get(tensor, 1.0)
        match tensor.op:
            case ops.Lookup(table):
                found.setdefault(table, (0, _LOGIT_SPREAD / math.sqrt(tensor.width)))
            case ops.Linear(weight):
                found[weight] = 0, gain / math.sqrt(tensor.inputs[0].width)
            case ops.Norm(weight=Weight() as weight, offset=offset):
                # With mixed signs before it, a tied head does not just predict its input again.
                feeds_head = head is not None and tensor in head.inputs
                found[weight] = (-offset, 1.0) if feeds_head else (gain - offset, gain / 4)
            case Experts() as experts:
                for stack in experts.stacks:
                    found[stack.weight] = 0, stack.inputs**-0.5 if stack.inputs > 1 else 0.3
            case HeadLinear(weight):
                found[weight] = 0, 1 / math.sqrt(weight.shape[1])
            case Convolve(weight=weight):
                found[weight] = 0, 1 / math.sqrt(weight.shape[-1])
            case ops.Attend(sinks=Weight() as weight):
                found[weight] = 1.0, 1.0
            case Recur():
                found |= dict.fromkeys(_constants_behind(tensor.inputs[3]), _SLOW_DECAY)
            case ops.Constant(Weight() as weight):
                found[weight] = 1.0, 0.05
            case ops.Elementwise("max" | "min" as operator):  # bounds, which cut off the extremes
                bounds = (w for x in tensor.inputs if not x.inputs for w in x.op.weights)
                found |= dict.fromkeys(bounds, (-2.0 if operator == "max" else 2.0, 0.1))
        if isinstance(tensor.op, ops.Linear | ops.Norm | Convolve) and tensor.op.bias:
            found[tensor.op.bias] = 0, 0.3 * gain
    return found


def _mxfp4_noise(random: np.random.Generator, stack: Stack) -> Array:
    """The spread of any other matrix, to the nearest power of two."""
    scale = 2.0 ** -round(math.log2(mxfp4.VALUES.std() * math.sqrt(stack.inputs)))
    return np.asarray(random.choice(mxfp4.VALUES, stack.weight.shape) * scale, np.float32)


def _constants_behind(tensor: Tensor) -> Iterator[Weight]:
    """The weights in the arithmetic that gives a tensor, back to the nearest projections."""
    seen, pending = {tensor}, [tensor]
    while pending:
        op, inputs = pending[-1].op, pending.pop().inputs
        if isinstance(op, ops.Constant):
            yield from op.weights
        elif not op.weights:
            pending += [x for x in inputs if x not in seen]
            seen.update(inputs)


def _noise(random: np.random.Generator, weight: Weight, on_grid: bool) -> Array:
    """Mean near 0, spread near 1."""
    if not on_grid or len(weight.shape) < 2:
        return random.standard_normal(weight.shape)
    levels = random.integers(-7, 8, weight.shape)
    # Any 16 neighbours hold both ends of the grid, so each block's own grid is this one.
    diagonal = sum(np.indices(weight.shape, sparse=True)) % 16
    return np.where(diagonal == 0, -8, np.where(diagonal == 8, 7, levels)) / 4.8
