"""How well a build predicts a text, beside its checkpoint."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from attnc.diagnostics import error
from attnc.options import StrPath
from attnc.prompts.encoder import Encoder
from attnc.runtime.session import Array, Session
from attnc.textfiles import read_text
from attnc.verification.comparison import Comparison, Reference, log_softmax
from attnc.verification.prose import PROSE
from attnc.verification.scenarios import Subject

# The prompt is long enough to take a build's path for long steps.
_PROMPT, _SCORED = 512, 256
_USUAL_PASSAGES = 4


@dataclass(frozen=True)
class Passage:
    """`ids[:start]` is a prompt. Each later token is scored, and then fed in a step of its own."""

    ids: tuple[int, ...]
    start: int


@dataclass(frozen=True)
class Text:
    name: str
    passages: tuple[Passage, ...]

    @property
    def room(self) -> int:
        return max(len(passage.ids) for passage in self.passages)

    def played(self, session: Session) -> Array:
        """[positions, vocab]. A token at a time, any folder gives them, and as it does in use."""
        rows = []
        for passage in self.passages:
            session.reset(1)
            rows.append(session.step([passage.ids[: passage.start]])[0])
            rows += [session.step([[token]])[0] for token in passage.ids[passage.start : -1]]
        return np.array(rows)

    def expected(self, reference: Reference) -> Array:
        each = (
            reference(p.ids[:-1], None, range(p.start - 1, len(p.ids) - 1)).astype(np.float32)
            for p in self.passages
        )
        return np.concatenate([*each])

    def accuracy(self, found: Comparison) -> Accuracy:
        tokens = [token for passage in self.passages for token in passage.ids[passage.start :]]
        figures = found.divergence, found.agreement
        perplexities = _perplexity(found.got, tokens), _perplexity(found.want, tokens)
        return Accuracy(self.name, len(tokens), *figures, *perplexities)


@dataclass(frozen=True)
class Accuracy:
    """On `positions` tokens of a text: the mean KL `divergence` from the checkpoint in nats, the
    share of first choices that agree with the checkpoint's, and the perplexity of both."""

    text: str
    positions: int
    divergence: float
    agreement: float
    perplexity: float
    reference_perplexity: float

    def as_data(self) -> dict[str, Any]:
        """An infinite figure is None."""
        return {name: None if x == np.inf else x for name, x in asdict(self).items()}

    def __str__(self) -> str:
        return (
            f"On {self.positions:,} tokens of {self.text}: KL {abs(self.divergence):.4f} from the "
            f"checkpoint, top-1 agreement {self.agreement:.1%}, and perplexity "
            f"{self.perplexity:.2f} against its {self.reference_perplexity:.2f}."
        )


def read_passages(
    file: StrPath, tokenizer: Path, subject: Subject, positions: int | None = None
) -> Text:
    """At most `positions` tokens to score, from evenly spaced places in the file."""
    ids = Encoder(tokenizer).ids(read_text(file).strip())
    ids = [token for token in ids if token < subject.vocab and token not in subject.reserved]
    if not (passages := tuple(_passages(ids, subject, positions))):
        if subject.capacity < subject.prefix + 2:
            raise error(f"a capacity of {subject.capacity} leaves no token to score")
        raise error(
            f"`{file}` is too short to score: it has {len(ids)} tokens",
            hint="a thousand words or more give a steady figure",
        )
    return Text("built-in prose" if file == PROSE else Path(file).name, passages)


def _passages(ids: Sequence[int], subject: Subject, positions: int | None) -> Iterable[Passage]:
    opening = () if subject.bos is None else (subject.bos,)
    room = min(subject.capacity - len(opening), len(ids))
    prompt = max(min(_PROMPT, room // 2), subject.prefix - len(opening), 1)
    if (scored := min(_SCORED, room - prompt)) < 1:
        return
    left = min(positions or _USUAL_PASSAGES * scored, len(ids) - prompt)
    count = -(-left // scored)
    gap = (len(ids) - prompt - left) // count
    for index in range(count):
        first, own = index * (scored + gap), min(scored, left - index * scored)
        yield Passage((*opening, *ids[first : first + prompt + own]), len(opening) + prompt)


def _perplexity(logits: Array, tokens: Sequence[int]) -> float:
    likelihoods = [log_softmax(row)[token] for row, token in zip(logits, tokens, strict=True)]
    with np.errstate(over="ignore"):
        return float(np.nan_to_num(np.exp(-np.mean(likelihoods)), nan=np.inf, posinf=np.inf))
