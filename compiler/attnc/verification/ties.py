"""Where 16-bit rounding may rightly choose other experts than the reference does."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from attnc.ir.experts import Experts
from attnc.ir.program import Tensor, compares
from attnc.ir.runs import TopK
from attnc.runtime.session import Array, MediaInputs
from attnc.verification.numpy_model import NumpyModel

_MASKED = 1e6  # a router rules an expert out with a score far below this


@dataclass(frozen=True)
class Slack:
    """For each position, how far other choices can move its logits: [positions, 1].

    It is infinite at a near tie. Later tokens attend to that one, so theirs comes from a second run
    with every near tie decided the other way. `noise` is rounding's share of the scores' spread.
    """

    model: NumpyModel
    noise: float

    def __call__(self, ids: Sequence[int], media: MediaInputs | None, at: Sequence[int]) -> Array:
        plain, swapped = _Choices(self.noise, swaps=False), _Choices(self.noise, swaps=True)
        logits, other = (replace(self.model, alter=c)(ids, media, at) for c in (plain, swapped))
        slack = 2 * np.abs(logits - other).max(axis=-1)
        for tensor, (scores, gaps) in plain.seen.items():
            moved = np.abs(swapped.seen[tensor][0] - scores).max(axis=-1)
            tied = (gaps < 2 * moved).any(axis=-1)
            slack[tied[list(at)] if len(tied) == len(ids) else tied] = np.inf
        return np.asarray(slack[:, None])


@dataclass
class _Choices:
    """`seen` has each choice's [rows, runs, scores], and by how much each run is clear of a tie."""

    noise: float
    swaps: bool
    seen: dict[Tensor, tuple[Array, Array]] = field(default_factory=dict)

    def __call__(self, tensor: Tensor, operands: list[Array]) -> list[Array]:
        op = tensor.op
        if isinstance(op, Experts):
            scores = self._ranked(tensor, operands[1][:, None], op.active)
            return [operands[0], scores[:, 0], operands[2]]
        if isinstance(op, TopK):
            runs = operands[0].reshape(len(operands[0]), -1, op.per)
            return [self._ranked(tensor, runs, op.count).reshape(operands[0].shape)]
        if compares(op) and tensor.has_rows and tensor.width > 1:
            pairs = self._ranked(tensor, np.stack(np.broadcast_arrays(*operands), axis=-1), 1)
            return [pairs[..., 0], pairs[..., 1]]
        return operands

    def _ranked(self, tensor: Tensor, scores: Array, count: int) -> Array:
        if count >= scores.shape[-1]:
            return scores
        edge = np.argsort(-scores, kind="stable")[..., count - 1 : count + 1]
        pair = np.take_along_axis(scores, edge, axis=-1)
        live = np.where(np.abs(scores) < _MASKED, scores, 0)
        gaps = pair[..., 0] - pair[..., 1] - self.noise * live.std()
        self.seen[tensor] = live, gaps
        if self.swaps:
            scores = scores.copy()
            np.put_along_axis(
                scores, edge, np.where(gaps[..., None] < 0, pair[..., ::-1], pair), -1
            )
        return scores
