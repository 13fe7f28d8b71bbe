"""A spec's programs evaluated in NumPy: one whole sequence at a time, with no cache.

It shares no code with emission, so the two agree only if both follow the language's rules.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from attnc.ir import program as ops
from attnc.ir.attention import Group, Layer
from attnc.ir.experts import Experts
from attnc.ir.head_linear import HeadLinear
from attnc.ir.indices import WithoutMedia
from attnc.ir.model import Encoder, Model
from attnc.ir.patches import AttendPatches, Extent, Merge
from attnc.ir.program import Program, Tensor, Weight
from attnc.ir.recurrent import Convolve, Recur
from attnc.runtime.images import PIXELS
from attnc.runtime.media import SAMPLES
from attnc.runtime.session import Array, MediaInputs
from attnc.verification import numpy_masks, numpy_patches
from attnc.verification.inside import Inside, layer_outputs
from attnc.verification.numpy_experts import mixed
from attnc.verification.numpy_recurrent import convolved, recurred
from attnc.verification.numpy_rows import turned, within_rows

_QUERIES_AT_ONCE = 256  # bounds the memory that scores take


@dataclass(frozen=True)
class NumpyModel:
    """`read` gives a checkpoint's tensor, as `open_checkpoint(folder, model).read` does.

    `f32_products` are twice as fast, and exact enough beside a quantised build. `alter` may change
    each tensor's operands.
    """

    model: Model
    read: Callable[[Weight], Array]
    f32_products: bool = False
    alter: Callable[[Tensor, list[Array]], list[Array]] | None = None

    def __call__(
        self, ids: Sequence[int], media: MediaInputs | None = None, at: Sequence[int] | None = None
    ) -> Array:
        """float64 logits for each token, or for those at the positions `at`."""
        return self._run(ids, media or {}).result(self.model.decoder, at)

    def inside(self, ids: Sequence[int], media: MediaInputs | None) -> Inside:
        found, layers = Inside(), layer_outputs(self.model.decoder)

        def see(tensor: Tensor, rows: Array) -> None:
            if tensor in layers:
                found.add_output(layers[tensor], rows)

        run = self._run(ids, media or {})
        if layers:
            order = self.model.decoder.tensors
            run.result(Program(order[: 1 + max(map(order.index, layers))]), see=see)
        for layer, (keys, values) in run.keys_and_values.items():
            found.add_cache(layer, keys, values)
        return found

    def _run(self, ids: Sequence[int], media: MediaInputs) -> _Run:
        inputs = {"tokens": np.array(ids), "positions": np.arange(len(ids))}
        features, encoders = {}, self.model.media
        if encoders and PIXELS in media:
            image = encoders.image
            seen = [self._seen(image, *each) for each in numpy_patches.images(image.layout, media)]
            features[image.token] = np.concatenate([rows for rows, _ in seen])
            if self.model.spatial:
                grids = (places for _, places in seen)
                inputs["axes"] = numpy_patches.token_positions(
                    inputs["tokens"] == image.token, grids
                )
        if encoders and encoders.audio and SAMPLES in media:
            run = _Run(self, {"samples": media[SAMPLES][0].astype(np.float64)}, {})
            features[encoders.audio.token] = run.result(encoders.audio.program)
        inputs["placeholders"] = np.array([encoder.token for encoder in self.model.encoders])
        return _Run(self, inputs, features)

    def _seen(self, encoder: Encoder, pixels: Array, places: Array) -> tuple[Array, Array]:
        """One image's features, and their [x, y]."""
        run = _Run(self, {"pixels": pixels, "patch_x": places[:, 0], "patch_y": places[:, 1]}, {})
        run.places[len(places)] = places
        features = run.result(encoder.program)
        return features, run.places[len(features)]


class _Run:
    def __init__(
        self,
        owner: NumpyModel,
        inputs: Mapping[str, Array],
        features: Mapping[int, Array],
    ) -> None:
        self.owner, self.read = owner, owner.read
        self.inputs, self.features = inputs, features
        self.keys_and_values: dict[int, tuple[Array, Array]] = {}
        self.places: dict[int, Array] = {}  # in an image: the rows' [x, y], by how many there are

    def result(
        self,
        program: Program,
        at: Sequence[int] | None = None,
        see: Callable[[Tensor, Array], None] = lambda *_: None,
    ) -> Array:
        last_use = {operand: tensor for tensor in program.tensors for operand in tensor.inputs}
        # Unwanted rows are dropped before the head, whose result is as wide as the vocabulary.
        tail = _row_wise_tail(program) if at is not None else set()
        values: dict[Tensor, Array] = {}
        for tensor in program.tensors:
            operands = [
                values[x][list(at or ())] if _enters(x, tensor, tail) else values[x]
                for x in tensor.inputs
            ]
            if self.owner.alter and program is self.owner.model.decoder:
                operands = self.owner.alter(tensor, operands)
            values[tensor] = self.value(tensor, operands)
            see(tensor, values[tensor])
            for operand in set(tensor.inputs):
                if last_use[operand] is tensor:
                    del values[operand]
        result = values[program.result]
        return result if at is None or tail else result[list(at)]

    def value(self, tensor: Tensor, operands: Sequence[Array]) -> Array:
        match tensor.op:
            case ops.Input(name):
                return self.inputs[name]
            case ops.Lookup(table):
                return self.read(table).reshape(-1, tensor.width)[operands[0]].astype(np.float64)
            case ops.Linear(weight, bias, transposed):
                matrix = self.read(weight).reshape(weight.shape[0], -1)
                matrix = matrix if transposed else matrix.T
                product = _f32_product if self.owner.f32_products else _product
                return np.asarray(product(operands[0], matrix) + (self.read(bias) if bias else 0))
            case ops.Norm() as norm:
                return self.normalised(norm, operands[0])
            case ops.Constant(value):
                numbers = self.read(value) if isinstance(value, Weight) else value
                return np.array(numbers, float).reshape(1, -1)
            case ops.Attend(layer, sinks):
                return self.attended(layer, self.read(sinks) if sinks else None, *operands)
            case Experts() as op:
                return mixed(
                    op, self.read, lambda x: _Run(self.owner, x, {}).result(op.activate), *operands
                )
            case HeadLinear(weight, heads, start, rows, transposed):
                own = self.read(weight).reshape(heads, -1, weight.shape[1])[:, start : start + rows]
                x = _split(operands[0], heads)
                result = x @ (own if transposed else own.transpose(0, 2, 1))
                return np.asarray(result.transpose(1, 0, 2).reshape(-1, tensor.width))
            case Convolve(weight=weight, bias=bias):
                sums = convolved(operands[0], self.read(weight).astype(np.float64))
                return np.asarray(sums + (self.read(bias) if bias else 0))
            case Recur() as recurrence:
                return recurred(recurrence, *operands)
            case ops.WithMedia():
                merged = np.pad(operands[0], [(0, 0), (0, tensor.width - operands[0].shape[1])])
                for token, features in self.features.items():
                    merged[self.inputs["tokens"] == token] = features
                return merged
            case WithoutMedia(token):
                return np.where(
                    np.isin(operands[0], self.inputs["placeholders"]), token, operands[0]
                )
            case AttendPatches(group):
                return self.attended_patches(group, *operands)
            case Merge() as merge:
                x = operands[0]
                squares, places = numpy_patches.merged(merge, x, self.places[len(x)])
                self.places[len(squares)] = places
                return squares
            case Extent():
                return np.full_like(operands[0], operands[0].max() + 1)
        return within_rows(tensor.op, operands, tensor.width)

    def normalised(self, norm: ops.Norm, x: Array) -> Array:
        runs = x.reshape(len(x), -1, norm.per)
        if norm.kind == "layer":
            runs = runs - runs.mean(axis=-1, keepdims=True)
        runs = runs / np.sqrt((runs * runs).mean(axis=-1, keepdims=True) + norm.eps)
        if norm.weight:
            runs = runs * (norm.offset + self.read(norm.weight).astype(np.float64))
        if norm.bias:
            runs = runs + self.read(norm.bias)
        return np.asarray(runs.reshape(x.shape))

    def attended(
        self, layer: Layer, sinks: Array | None, query: Array, *key_and_value: Array
    ) -> Array:
        group, axes = layer.group, self.inputs.get("axes")
        if key_and_value:
            key, value = (_split(x, group.kv_heads) for x in key_and_value)
            self.keys_and_values[layer.index] = turned(key, group.rope, axes), value
        key, value = self.keys_and_values[layer.index if layer.lender is None else layer.lender]
        query = turned(_split(query, group.heads), group.rope, axes)
        output = attention(group, self.inputs["tokens"].tolist(), query, key, value, sinks)
        return output.transpose(1, 0, 2).reshape(-1, group.heads * group.head_dim)

    def attended_patches(self, group: Group, query: Array, key: Array, value: Array) -> Array:
        count = len(query)
        axes = np.column_stack([np.arange(count), self.places[count][:, ::-1]])
        query = turned(_split(query, group.heads), group.rope, axes)
        key = turned(_split(key, group.kv_heads), group.rope, axes)
        output = attention(group, [0] * count, query, key, _split(value, group.kv_heads))
        return output.transpose(1, 0, 2).reshape(count, -1)


def attention(
    group: Group,
    tokens: Sequence[int],
    query: Array,
    key: Array,
    value: Array,
    sinks: Array | None = None,
) -> Array:
    """[heads, tokens, head_dim] from rotated operands of that layout. Seeing no key gives zeros."""
    key, value = (np.repeat(x, group.heads // group.kv_heads, axis=0) for x in (key, value))
    parts = []
    for start in range(0, len(tokens), _QUERIES_AT_ONCE):
        rows = range(start, min(start + _QUERIES_AT_ONCE, len(tokens)))
        scores = query[:, start : rows.stop] @ key.transpose(0, 2, 1) * group.scale
        if group.softcap is not None:
            scores = group.softcap * np.tanh(scores / group.softcap)
        if group.bias is not None:
            scores = scores + numpy_masks.bias(group.bias, tokens, group.heads, rows)
        seen = numpy_masks.visible(group.mask, tokens, group.heads, rows)
        scores = np.where(seen, scores, -np.inf)
        sink = -np.inf if sinks is None else sinks[:, None, None]
        largest = np.maximum(scores.max(axis=-1, keepdims=True), sink)
        largest = np.where(np.isneginf(largest), 0, largest)
        weights = np.exp(scores - largest)
        total = weights.sum(axis=-1, keepdims=True) + np.exp(sink - largest)
        parts.append(weights / np.where(total == 0, 1, total) @ value)
    return np.concatenate(parts, axis=1)


def _split(x: Array, heads: int) -> Array:
    return x.reshape(len(x), heads, -1).transpose(1, 0, 2)


def _product(x: Array, matrix: Array) -> Array:
    """In column blocks, so that a large matrix is never widened to float64 whole."""
    starts = range(0, matrix.shape[1], 8192)
    return np.hstack([x @ matrix[:, start : start + 8192].astype(np.float64) for start in starts])


def _f32_product(x: Array, matrix: Array) -> Array:
    return np.asarray(x.astype(np.float32) @ matrix, np.float64)


def _row_wise_tail(program: Program) -> set[Tensor]:
    """The tensors made after the last one that depends on which rows there are."""
    tail = set()
    for tensor in reversed(program.tensors):
        if tensor.op.mixes_rows:
            break
        tail.add(tensor)
    return tail


def _enters(operand: Tensor, user: Tensor, tail: set[Tensor]) -> bool:
    return user in tail and operand not in tail and operand.has_rows
