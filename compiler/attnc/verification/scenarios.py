"""The sequences of steps that expose a wrong cache, sized for one model."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TypedDict

import numpy as np

from attnc.manifest import Contract, MediaEntry, Tokens
from attnc.runtime import images
from attnc.runtime.media import SAMPLES, marker_tokens
from attnc.runtime.session import MediaInputs

_STAND_IN_WINDOW = 8  # sizes the steps of a model that has no window


class Described(TypedDict):
    """The part of a manifest that another exporter's folder can give too."""

    contract: Contract
    tokens: Tokens


@dataclass(frozen=True)
class Step:
    """Tokens for each row, sent after rewinding to `rewind` tokens if that is set."""

    rows: tuple[tuple[int, ...], ...]
    media: MediaInputs | None = None
    rewind: int | None = None


@dataclass(frozen=True)
class Scenario:
    """At most one step carries media. `needs_driver` marks what stock genai cannot send."""

    name: str
    steps: tuple[Step, ...]
    needs_driver: bool = False


@dataclass(frozen=True)
class Subject:
    """What scenarios must know of a model.

    Text avoids the `reserved` ids, and is cut from `corpus` if there is one. `long` is the least
    length of the long prompt. `tail` adds decode steps to each scenario. `batch_turns` says that a
    batch can take several tokens twice, and `genai_rewinds` that genai can cut the caches. A
    `recurrent` model rewinds only to 0. `genai_pads` says that genai can continue a padded batch.
    """

    vocab: int
    capacity: int
    windows: tuple[int, ...] = ()
    reserved: frozenset[int] = frozenset()
    bos: int | None = None
    block_tokens: tuple[int, ...] = ()
    prefix: int = 0
    media: MediaEntry | None = None
    corpus: tuple[int, ...] = ()
    long: int = 0
    tail: int = 0
    batch_turns: bool = True
    genai_rewinds: bool = True
    recurrent: bool = False
    genai_pads: bool = True


def subject_of(described: Described) -> Subject:
    contract, tokens = described["contract"], described["tokens"]
    media = contract["media"]
    reserved = marker_tokens(contract) | {tokens["pad"], *tokens["stop"]}
    reserved |= set(images.described(media)["marker"] if media else ())
    taken = {media["image_token"] if media else None, *contract.get("refused_tokens", ())}
    return Subject(
        vocab=contract["vocab"],
        capacity=contract["capacity"],
        windows=tuple(contract["windows"]),
        reserved=reserved,
        bos=None if tokens["bos"] in reserved else tokens["bos"],
        block_tokens=tuple(
            block[0] for block in contract["block_tokens"] if taken.isdisjoint(block)
        ),
        prefix=contract["prefix"],
        media=media,
        batch_turns=contract["batch_turns"],
        genai_rewinds=contract["fixed_buffers"] or contract["abilities"]["rewind"],
        genai_pads=contract["fixed_buffers"] or not (media and images.described(media)["spatial"]),
        recurrent=any(state["update"] == "replace" for state in contract["states"]),
    )


def scenarios(subject: Subject, seed: int = 0) -> list[Scenario]:
    """Every scenario that applies to the model, shortened where its capacity demands."""
    writer = _Writer(subject, np.random.default_rng(seed))
    found = (*writer.single_rows(), *writer.batches(), *writer.blocks())
    return [scenario for scenario in found if scenario.steps]


class _Writer:
    def __init__(self, subject: Subject, random: np.random.Generator) -> None:
        self.subject, self.random = subject, random
        self.windows = sorted({w for w in subject.windows if w < subject.capacity})
        self.windows = self.windows or [min(_STAND_IN_WINDOW, subject.capacity)]
        self.window = self.windows[-1]
        self.long = min(max(3 * self.window + 5, subject.long), max(subject.capacity - 3, 1))
        pool = np.array(subject.corpus) if subject.corpus else np.arange(subject.vocab)
        self.pool = pool[~np.isin(pool, list(subject.reserved)) & (pool < subject.vocab)]
        # Most scenarios are cuts of one text, so that one run of the reference serves them all.
        longest = max(self.long, 4 * self.window, subject.prefix) + 3 * self.window + 32
        longest += subject.tail
        self.text = self.opening(min(longest, subject.capacity))

    def single_rows(self) -> Iterator[Scenario]:
        w = self.window
        yield Scenario("prompt", self.cut([min(w + 4, 24)]))
        yield Scenario("long prompt", self.cut([self.long, 1, 1, 1]))
        for each in self.windows:
            label = f" of {each}" if len(self.windows) > 1 else ""
            decode = [max(each - 5, 1)] + [1] * 26
            yield Scenario(f"decode past the window{label}", self.cut(decode))
            edges = (self.cut([n, 1, 1], rewind=0) for n in (max(each - 1, 1), each, each + 1))
            yield Scenario(f"lengths around the window{label}", sum(edges, ()))
        yield Scenario("chunks", self.cut([3, 1, 2, w, w + 1, 2 * w, 1]))
        turn = max(min(self.long, self.subject.capacity - 13), 1)
        yield Scenario("long second turn", self.cut([5, 1, 1, turn, 1, 1, 3, 1]))
        yield Scenario("rewind", self.rewinding(), needs_driver=not self.subject.genai_rewinds)

    def rewinding(self) -> tuple[Step, ...]:
        """It goes back before any ring wraps, which is as far as every runtime allows."""
        kept = max(self.subject.prefix, min(self.windows[0] // 2, 4), 1)
        dropped = min(self.windows[0] - kept, 4) if self.subject.windows else 4
        if self.subject.recurrent or dropped < 1 or kept + dropped > self.subject.capacity:
            return ()
        rest = self.cut([kept, 2, 1, self.window + 1, 1])[1:]
        first = Step((self.text[:kept] + self.words(dropped),))
        return (first, Step(rest[0].rows, rewind=kept), *rest[1:])

    def batches(self) -> Iterator[Scenario]:
        w, least, capacity = self.window, max(self.subject.prefix, 1), self.subject.capacity
        tail = min(4 + self.subject.tail, (capacity - least) // 2)
        lengths = [max(min(n, capacity - tail), least) for n in (w - 1, 2 * w + 3, 3)]
        texts = [self.opening(lengths[0] + tail), self.text, self.opening(lengths[2] + tail)]
        steps = _in_turns(texts, [lengths, *[[1, 1, 1]] * tail])
        yield Scenario("padded batch", steps, needs_driver=not self.subject.genai_pads)

        turns = [[least + 4, least + 1], [1, w + 3], [w + 1, 2], [1, 1]]
        spare = capacity - sum(map(max, turns))
        if self.subject.batch_turns and spare >= 0:
            turns += [[1, 1]] * min(self.subject.tail, spare)
            texts = [self.text, self.opening(sum(map(max, turns)))]
            yield Scenario("rows at different speeds", _in_turns(texts, turns), needs_driver=True)

    def blocks(self) -> Iterator[Scenario]:
        media = self.subject.media
        lead = max(self.subject.prefix, 3)
        size = min(self.window + 4, self.subject.capacity - lead - 22 - self.subject.tail)
        if size < 2:
            return
        several = len(self.subject.block_tokens) + bool(media) > 1
        for token in self.subject.block_tokens:
            runs = (token,) * 5, (token,) * size, (token,) * size
            yield from self.in_turns(f" of token {token}" if several else "", lead, runs)
        if media:
            pair, last = (images.made_up(media, n, self.random) for n in ([5, size], [size]))
            found = [*images.split(pair, media), *images.split(last, media)]
            own = [images.placeholders(media, image) for image in found]
            if lead + len(own[0] + own[1]) + 8 + self.subject.tail <= self.subject.capacity:
                yield from self.in_turns("", lead, own, pair, last)
        if media and media["audio_token"] is not None:
            frames = min(size, 24)
            ids = self.opening(lead) + (media["audio_token"],) * frames + self.words(2)
            samples = self.random.normal(0, 0.3, (1, frames, media["samples_per_token"] or 0))
            clip = Step((ids,), {SAMPLES: samples.astype(np.float32)})
            yield Scenario("audio", (clip, *self.decode(4 + self.subject.tail)))

    def cut(self, sizes: Sequence[int], rewind: int | None = None) -> tuple[Step, ...]:
        """The shared text in steps of these sizes, for as long as it lasts."""
        steps: list[Step] = []
        start = 0
        for size in (max(sizes[0], self.subject.prefix), *sizes[1:], *[1] * self.subject.tail):
            if part := self.text[start : start + size]:
                steps.append(Step((part,), rewind=None if steps else rewind))
            start += size
        return tuple(steps)

    def decode(self, count: int) -> tuple[Step, ...]:
        return tuple(Step(((token,),)) for token in self.words(count))

    def opening(self, count: int) -> tuple[int, ...]:
        # Trained models attend strongly to their first token, so a window's edge shows best there.
        bos = () if self.subject.bos is None else (self.subject.bos,)
        return (bos + self.words(count))[:count]

    def words(self, count: int) -> tuple[int, ...]:
        if not self.subject.corpus:
            return tuple(self.random.choice(self.pool, count).tolist())
        start = int(self.random.integers(len(self.pool)))
        return tuple(self.pool.take(range(start, start + count), mode="wrap").tolist())

    def in_turns(
        self,
        which: str,
        lead: int,
        runs: Sequence[tuple[int, ...]],
        pair: MediaInputs | None = None,
        last: MediaInputs | None = None,
    ) -> Iterator[Scenario]:
        """Two blocks or images in a first turn, and a third in the second turn of another."""
        noun, tail = "image" if pair else "block", 4 + self.subject.tail
        both = runs[0] + self.words(1) + runs[1] + self.words(3)
        first = Step((self.opening(lead) + both,), pair)
        yield Scenario(f"adjacent {noun}s{which}", (first, *self.decode(tail)))
        second = Step((self.words(2) + runs[2] + self.words(2),), last)
        steps = Step((self.opening(lead + 6),)), *self.decode(2), second, *self.decode(tail)
        yield Scenario(f"{noun}{which} in a second turn", steps, needs_driver=bool(last))


def _in_turns(texts: Sequence[tuple[int, ...]], turns: Sequence[Sequence[int]]) -> tuple[Step, ...]:
    """Each turn says how many of its next tokens each row sends."""
    rests = [iter(text) for text in texts]
    return tuple(
        Step(tuple(tuple(islice(rest, n)) for rest, n in zip(rests, turn, strict=True)))
        for turn in turns
    )
