"""Choosing the next token, in the order of transformers' own steps."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypedDict

import numpy as np

from attnc.diagnostics import error
from attnc.runtime.session import Floats

_NUMBERS = ("temperature", "top_k", "top_p", "repetition_penalty")


class SamplingRequest(TypedDict):
    """What the caller gave. `None` means not given."""

    temperature: float | None
    top_k: int | None
    top_p: float | None
    repetition_penalty: float | None


@dataclass(frozen=True)
class Sampling:
    """A `temperature` of 0 is greedy. A `top_k` of 0 keeps every token."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0

    def choose(self, logits: Floats, held: Sequence[int], random: np.random.Generator) -> int:
        scores = logits.astype(np.float64)
        if (penalty := self.repetition_penalty) != 1:
            seen = np.unique(held)
            scores[seen] *= np.where(scores[seen] < 0, penalty, 1 / penalty)
        if self.temperature == 0:
            return int(scores.argmax())
        count = min(self.top_k or len(scores), len(scores))
        best = np.argpartition(-scores, count - 1)[:count]
        best = best[np.argsort(-scores[best], kind="stable")]
        with np.errstate(over="ignore"):  # a tiny temperature gives -inf, which is right
            weights = np.exp((scores[best] - scores[best[0]]) / self.temperature)
        weights[np.cumsum(weights) - weights >= self.top_p * weights.sum()] = 0
        return int(random.choice(best, p=weights / weights.sum()))


def check_sampling(asked: SamplingRequest, seed: int | None) -> None:
    ranges = (
        ("temperature", asked["temperature"], "0 or more", lambda x: 0 <= x < math.inf),
        ("top_k", asked["top_k"], "a whole number, 0 or more", _is_count),
        ("top_p", asked["top_p"], "above 0 and at most 1", lambda x: 0 < x <= 1),
        ("repetition_penalty", asked["repetition_penalty"], "above 0", lambda x: 0 < x < math.inf),
        ("seed", seed, "a whole number, 0 or more", _is_count),
    )
    for name, value, allowed, holds in ranges:
        if value is not None and not (isinstance(value, int | float) and holds(value)):
            raise error(f"`{name}` is {value!r}, and must be {allowed}")


def settled(asked: SamplingRequest, sample: bool, search: Mapping[str, Any]) -> Sampling:
    """Greedy, unless sampling is asked for. Then the folder's `search` gives the other settings."""
    given: dict[str, Any] = {key: value for key, value in asked.items() if value is not None}
    if not sample and given.keys() <= {"repetition_penalty"}:
        return Sampling(**given)
    defaults = {key: search[key] for key in _NUMBERS if key in search}
    return replace(Sampling(temperature=1.0), **defaults | given)


def _is_count(value: float) -> bool:
    return isinstance(value, int) and value >= 0
