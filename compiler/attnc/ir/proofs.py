"""What planning needs to know about a mask, proved by meaning for every position in a capacity.

Each proof searches for a counterexample. For every query it bounds the mask over a range of keys,
and halves the ranges that the bounds do not settle. A search that runs out of work answers no.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from attnc.diagnostics import Span, error
from attnc.ir import masks as m
from attnc.ir.intervals import Array, Range, Rows, bounds, truth

_WORK = 200_000_000  # expression nodes times rows, in one search: a second or two
_LARGEST_BATCH = 1 << 16
_MOST_OPEN_ROWS = 1 << 21
_MOST_KINDS_OF_BLOCK = 4
_MOST_GUESSES = 4

Together = Mapping[m.Blocks, bool]
Keys = Callable[[Array], Range]


@dataclass(frozen=True)
class Witness:
    q: int
    k: int
    head: int | None
    in_block: bool
    visible: bool

    def __str__(self) -> str:
        head = "" if self.head is None else f" in head {self.head}"
        block = " when they are in one block" if self.in_block else ""
        verb = "sees" if self.visible else "does not see"
        return f"query {self.q} {verb} key {self.k}{head}{block}"


@dataclass(frozen=True)
class MaskFacts:
    """What is proved of a mask.

    `difference` shows that it is not `causal`; it is None too if neither could be shown. A query
    sees no key further back than its last `reach`, unless a run holds both. A mask that
    `fills_reach` hides none of those keys, and one that `sees_self` leaves no query without a key.
    One that `fills_all` hides no earlier key. Beyond the first `kept` keys a query sees only its
    last `window`, which is the reach if none are kept; with `fills_window` it sees all of both.
    """

    causal: bool
    difference: Witness | None
    reach: int
    fills_reach: bool
    sees_self: bool
    looks_ahead: bool
    hides_all: bool
    fills_all: bool
    kept: int
    window: int
    fills_window: bool


class _UnsureError(Exception):
    pass


def analyse(mask: m.Predicate, heads: int, capacity: int, span: Span | None = None) -> MaskFacts:
    """Prove a mask's facts, or refuse a mask that no cache can serve."""
    check_range(mask, capacity, span)
    blocks = m.blocks_of(mask)
    if len(blocks) > _MOST_KINDS_OF_BLOCK:
        raise error(f"a mask may use at most {_MOST_KINDS_OF_BLOCK} kinds of block", span)
    search = _Search(mask, heads, capacity)
    runs = [kind for kind in blocks if isinstance(kind, m.Runs)]
    apart: list[Together] = [dict.fromkeys(runs, False)]

    def behind(q: Array) -> Range:
        return np.zeros_like(q), q

    def ahead(q: Array) -> Range:
        return q + 1, np.full_like(q, capacity - 1)

    _refuse_look_ahead(*search.never(True, ahead, [dict.fromkeys(blocks, False)]), span)
    sees_all, hidden = search.never(False, behind, _either_way(runs))
    sees_no_more, extra = search.never(True, ahead, _either_way(runs))
    reach = search.reach(apart[0])
    sees_self, _ = search.never(False, lambda q: (q, q), _either_way(list(blocks)))
    fills, _ = search.never(False, lambda q: (np.maximum(q - reach + 1, 0), q), apart)
    causal = sees_all and sees_no_more
    blind = not sees_self and search.never(True, behind, _either_way(list(blocks)))[0]
    kept, window, fills_window = 0, reach, fills
    for count in _kept_counts(mask, reach):
        if count + (rest := search.reach(apart[0], count)) < kept + window:
            kept, window = count, rest
    if kept:
        fills_window = (
            search.never(False, lambda q: (np.maximum(q - window + 1, 0), q), apart)[0]
            and search.never(False, lambda q: (np.zeros_like(q), np.minimum(q, kept - 1)), apart)[0]
        )
    return MaskFacts(
        causal=causal,
        difference=hidden or extra,
        reach=reach,
        fills_reach=fills and sees_self,
        sees_self=sees_self,
        looks_ahead=not sees_no_more,
        hides_all=blind and sees_no_more,
        fills_all=sees_all,
        kept=kept,
        window=window,
        fills_window=fills_window and sees_self,
    )


def _kept_counts(mask: m.Predicate, reach: int) -> list[int]:
    """Guesses at how many first keys stay visible: the numbers that `k` alone is compared with."""
    counts = set()
    for node in m.walk(mask):
        match node:
            case m.SameBlock(m.Prefix(length)):
                counts.add(length)
            case m.Compare() if m.K in (parts := set(m.walk(node))) and m.Q not in parts:
                numbers = (int(part.value) for part in parts if isinstance(part, m.Number))
                counts.update(n + more for n in numbers for more in (0, 1))
    return sorted(count for count in counts if 0 < 2 * count < reach)[-_MOST_GUESSES:]


def check_range(expression: m.Expression, capacity: int, span: Span | None) -> None:
    """Refuse arithmetic that would overflow, in the proofs or in the graph."""
    positions = np.asarray(-float(capacity)), np.asarray(float(capacity))
    for node in m.walk(expression):
        if not isinstance(node, m.Arithmetic | m.PerHead | m.Number):
            continue
        for together in (False, True):
            rows = Rows(positions, positions, None, dict.fromkeys(m.blocks_of(node), together))
            with np.errstate(all="ignore"):
                largest = np.abs(bounds(node, rows)).max()
            if not largest < (2.0**52 if m.is_whole(node) else 1e30):
                raise error(
                    f"this arithmetic overflows within a capacity of {capacity}",
                    span,
                    "keep whole numbers below 2 ** 52, and others below 1e30",
                )


def _refuse_look_ahead(proved: bool, witness: Witness | None, span: Span | None) -> None:
    hint = "join it with `and causal`; a query may look ahead only inside `same_block` or `prefix`"
    if witness:
        raise error(f"this mask looks ahead, which no cache can serve: {witness}", span, hint)
    if not proved:
        raise error("this mask is too intricate to prove that it never looks ahead", span, hint)


def _either_way(blocks: list[m.Runs] | list[m.Blocks]) -> list[Together]:
    choices = itertools.product((False, True), repeat=len(blocks))
    return [dict(zip(blocks, choice, strict=True)) for choice in choices]


class _Search:
    def __init__(self, mask: m.Predicate, heads: int, capacity: int) -> None:
        self._mask = mask
        self._heads = heads if m.varies_by_head(mask) else 1
        self._capacity = capacity
        self._cost = sum(1 for _ in m.walk(mask))
        self._work = 0

    def never(
        self, visible: bool, keys: Keys, cases: list[Together]
    ) -> tuple[bool, Witness | None]:
        """Prove that the mask is never `visible` on those keys, or find where it first is."""
        self._work = 0
        try:
            for together in cases:
                for q, head in self._queries():
                    if found := self._first(visible, np.stack([q, head, *keys(q)]), together):
                        return False, found
        except _UnsureError:
            return False, None
        return True, None

    def reach(self, together: Together, first: int = 0) -> int:
        """How far back a query sees, among the keys from `first` on."""
        self._work = 0
        reach = 1
        try:
            # The last queries see furthest as a rule, which leaves little to search for the rest.
            for q, head in self._queries():
                q = self._capacity - 1 - q
                rows = np.stack([q, head, np.full_like(q, first), q - reach])
                while rows.size:
                    settled, rows = self._round(True, rows, together)
                    reach = int(np.max(settled[0] - settled[2] + 1, initial=reach))
                    rows[3] = np.minimum(rows[3], rows[0] - reach)
        except _UnsureError:
            return self._capacity
        return reach

    def _first(self, visible: bool, rows: Array, together: Together) -> Witness | None:
        found = None
        while rows.size:
            settled, rows = self._round(visible, rows, together)
            if settled.size:
                q, head, k, _ = map(int, settled[:, np.argmin(settled[0])])
                named = head if self._heads > 1 else None
                found = Witness(q, k, named, any(together.values()), visible)
                rows = rows[:, rows[0] < q]
        return found

    def _round(self, visible: bool, rows: Array, together: Together) -> tuple[Array, Array]:
        """Of (q, head, first key, last key) columns: the `visible` ones, and open halves."""
        rows = rows[:, rows[2] <= rows[3]]
        q, head, low, high = rows
        self._work += self._cost * max(q.size, 1000)
        if self._work > _WORK or q.size > _MOST_OPEN_ROWS:
            raise _UnsureError
        judged = truth(self._mask, Rows((q, q), (low, high), head, together))
        always, maybe = (np.broadcast_to(flags, q.shape) for flags in judged)
        left = rows[:, maybe & ~always]
        right = left.copy()
        left[3] = (left[2] + left[3]) // 2
        right[2] = left[3] + 1
        return rows[:, always if visible else ~maybe], np.concatenate([left, right], axis=1)

    def _queries(self) -> Iterator[Range]:
        """Every (query, head) pair, in batches that start small."""
        start, size, total = 0, 16, self._capacity * self._heads
        while start < total:
            pairs = np.arange(start, min(start + size, total), dtype=np.float64)
            yield pairs // self._heads, pairs % self._heads
            start, size = start + size, min(size * 16, _LARGEST_BATCH)
