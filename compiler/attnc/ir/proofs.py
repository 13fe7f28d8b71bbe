"""What planning needs to know about a mask, proved by meaning for every position in a capacity.

Each proof searches for a counterexample. It first bounds the mask over whole ranges of queries. For
each query that this leaves open, it bounds the mask over a range of keys, and halves the ranges
that the bounds do not settle. A search that runs out of work answers no.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from attnc.diagnostics import Span, error
from attnc.ir import masks as m
from attnc.ir.intervals import Array, Range, Rows, bounds, truth

_WORK = 200_000_000  # expression nodes times rows, in one search: a second or two
_SEARCHES = 6  # a whole spec may do the work of this many
_QUERY_RANGES = 256
_LARGEST_BATCH = 1 << 16
_MOST_OPEN_ROWS = 1 << 21
_MOST_KINDS_OF_BLOCK = 4
_MOST_GUESSES = 4

Together = Mapping[m.Blocks, bool]


@dataclass
class Budget:
    """The work done on all the masks of one spec, and what is proved of them so far."""

    spent: int = 0
    proved: dict[tuple[m.Predicate, int, int], MaskFacts] = field(default_factory=dict)


@dataclass(frozen=True)
class _Pairs:
    """Those with `q - k` from `nearest` to `furthest`, and `k` from `first` to `last`."""

    nearest: float
    furthest: float
    first: float = 0
    last: float = math.inf

    def keys(self, low: Array, high: Array, capacity: int) -> Range:
        """The first and the last key for the queries from `low` to `high`."""
        last = min(self.last, capacity - 1)
        return np.maximum(low - self.furthest, self.first), np.minimum(high - self.nearest, last)


@dataclass(frozen=True)
class Counterexample:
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
    difference: Counterexample | None
    reach: int
    fills_reach: bool
    sees_self: bool
    looks_ahead: bool
    hides_all: bool
    fills_all: bool
    kept: int
    window: int
    fills_window: bool


@dataclass(frozen=True)
class UncachedFacts:
    """What is proved of a mask that no cache has to serve."""

    hides_nothing: bool
    sees_self: bool
    causal: bool = False  # no kernel here would gain by knowing


class _UnsureError(Exception):
    pass


def analyse(
    mask: m.Predicate,
    heads: int,
    capacity: int,
    span: Span | None = None,
    budget: Budget | None = None,
) -> MaskFacts:
    """Prove a mask's facts, or refuse a mask that no cache can serve."""
    budget = budget or Budget()
    if (key := (mask, heads, capacity)) not in budget.proved:
        budget.proved[key] = _analyse(mask, heads, capacity, span, budget)
    return budget.proved[key]


def _analyse(
    mask: m.Predicate, heads: int, capacity: int, span: Span | None, budget: Budget
) -> MaskFacts:
    check_range(mask, capacity, span)
    blocks = m.blocks_of(mask)
    if len(blocks) > _MOST_KINDS_OF_BLOCK:
        raise error(f"a mask may use at most {_MOST_KINDS_OF_BLOCK} kinds of block", span)
    search = _Search(mask, heads, capacity, budget)
    runs = [kind for kind in blocks if isinstance(kind, m.Runs)]
    apart: list[Together] = [dict.fromkeys(runs, False)]
    behind, ahead = _Pairs(0, capacity), _Pairs(-capacity, -1)

    # However little work is left, a mask that is joined with `causal` passes.
    unblocked: Together = dict.fromkeys(blocks, False)
    if search.open_queries(True, ahead, unblocked, capacity).size:
        _refuse_look_ahead(*search.never(True, ahead, [unblocked]), span)
    sees_all, hidden = search.never(False, behind, _either_way(runs))
    sees_no_more, extra = search.never(True, ahead, _either_way(runs))
    reach = search.reach(apart[0])
    sees_self, _ = search.never(False, _Pairs(0, 0), _either_way(list(blocks)))
    fills, _ = search.never(False, _Pairs(0, reach - 1), apart)
    causal = sees_all and sees_no_more
    blind = not sees_self and search.never(True, behind, _either_way(list(blocks)))[0]
    kept, window, fills_window = 0, reach, fills
    for count in _kept_counts(mask, reach):
        # A sparse mask also reaches a little less far without its first keys, to no purpose.
        if count + (rest := search.reach(apart[0], count)) < min(kept + window, reach * 3 // 4):
            kept, window = count, rest
    if kept:
        fills_window = (
            search.never(False, _Pairs(0, window - 1), apart)[0]
            and search.never(False, _Pairs(0, capacity, last=kept - 1), apart)[0]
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


def analyse_uncached(mask: m.Predicate, heads: int, rows: int, span: Span | None) -> UncachedFacts:
    """For a mask without blocks over so many rows, which may look ahead."""
    check_range(mask, rows, span)
    search = _Search(mask, heads, rows, Budget())
    return UncachedFacts(
        hides_nothing=search.never(False, _Pairs(-rows, rows), [{}])[0],
        sees_self=search.never(False, _Pairs(0, 0), [{}])[0],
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


def _refuse_look_ahead(proved: bool, example: Counterexample | None, span: Span | None) -> None:
    hint = "join it with `and causal`; a query may look ahead only inside `same_block` or `prefix`"
    if example:
        raise error(f"this mask looks ahead, which no cache can serve: {example}", span, hint)
    if not proved:
        raise error("this mask is too intricate to prove that it never looks ahead", span, hint)


def _either_way(blocks: list[m.Runs] | list[m.Blocks]) -> list[Together]:
    choices = itertools.product((False, True), repeat=len(blocks))
    return [dict(zip(blocks, choice, strict=True)) for choice in choices]


class _Search:
    def __init__(self, mask: m.Predicate, heads: int, capacity: int, budget: Budget) -> None:
        self._budget = budget
        self._stride = -(-capacity // _QUERY_RANGES)
        self._mask = mask
        self._heads = heads if m.varies_by_head(mask) else 1
        self._capacity = capacity
        self._cost = sum(1 for _ in m.walk(mask))
        self._work = 0

    def never(
        self, visible: bool, pairs: _Pairs, cases: list[Together]
    ) -> tuple[bool, Counterexample | None]:
        """Prove that the mask is never `visible` on those pairs, or find where it first is."""
        self._work = 0
        try:
            for together in cases:
                for q, head in self._queries(visible, pairs, together):
                    rows = np.stack([q, head, *pairs.keys(q, q, self._capacity)])
                    if found := self._first(visible, rows, together):
                        return False, found
        except _UnsureError:
            return False, None
        return True, None

    def reach(self, together: Together, first: int = 0) -> int:
        """How far back a query sees, among the keys from `first` on."""
        self._work = 0
        try:
            # The last query sees furthest as a rule, which leaves little to search for the rest.
            head = np.arange(self._heads, dtype=np.float64)
            reach = self._furthest(np.full_like(head, self._capacity - 1), head, first, 1, together)
            beyond = _Pairs(reach, self._capacity, first)
            for q, head in self._queries(True, beyond, together, backwards=True):
                reach = self._furthest(q, head, first, reach, together)
        except _UnsureError:
            return self._capacity
        return reach

    def open_queries(self, visible: bool, pairs: _Pairs, together: Together, stride: int) -> Array:
        """The start of each run of `stride` queries in which a pair may be `visible`."""
        low = np.arange(0, self._capacity, stride, dtype=np.float64)[:, None]
        high = np.minimum(low + stride, self._capacity) - 1
        keys, head = pairs.keys(low, high, self._capacity), np.arange(float(self._heads))
        gap = np.asarray(float(pairs.nearest)), np.asarray(float(pairs.furthest))
        always, maybe = truth(self._mask, Rows((low, high), keys, head, together, gap))
        unsettled = (maybe if visible else ~always) & (keys[0] <= keys[1])
        return np.asarray(low[unsettled.any(axis=1), 0])

    def _furthest(self, q: Array, head: Array, first: int, reach: int, together: Together) -> int:
        rows = np.stack([q, head, np.full_like(q, first), q - reach])
        while rows.size:
            settled, rows = self._round(True, rows, together)
            reach = int(np.max(settled[0] - settled[2] + 1, initial=reach))
            rows[3] = np.minimum(rows[3], rows[0] - reach)
        return reach

    def _first(self, visible: bool, rows: Array, together: Together) -> Counterexample | None:
        found = None
        while rows.size:
            settled, rows = self._round(visible, rows, together)
            if settled.size:
                q, head, k, _ = map(int, settled[:, np.argmin(settled[0])])
                named = head if self._heads > 1 else None
                found = Counterexample(q, k, named, any(together.values()), visible)
                rows = rows[:, rows[0] < q]
        return found

    def _round(self, visible: bool, rows: Array, together: Together) -> tuple[Array, Array]:
        """Of (q, head, first key, last key) columns: the `visible` ones, and open halves."""
        rows = rows[:, rows[2] <= rows[3]]
        q, head, low, high = rows
        self._spend(q.size)
        judged = truth(self._mask, Rows((q, q), (low, high), head, together))
        always, maybe = (np.broadcast_to(flags, q.shape) for flags in judged)
        left = rows[:, maybe & ~always]
        right = left.copy()
        left[3] = (left[2] + left[3]) // 2
        right[2] = left[3] + 1
        return rows[:, always if visible else ~maybe], np.concatenate([left, right], axis=1)

    def _spend(self, rows: int) -> None:
        work = self._cost * max(rows, 1000)
        self._work += work
        exhausted = self._work > _WORK or self._budget.spent + work > _SEARCHES * _WORK
        if exhausted or rows > _MOST_OPEN_ROWS:
            raise _UnsureError
        self._budget.spent += work

    def _queries(
        self, visible: bool, pairs: _Pairs, together: Together, backwards: bool = False
    ) -> Iterator[Range]:
        """Every (query, head) pair that is left open, in batches that start small."""
        self._spend(self._capacity // self._stride * self._heads)
        starts = self.open_queries(visible, pairs, together, self._stride)
        start, size, total = 0, 16, len(starts) * self._stride * self._heads
        while start < total:
            numbers = np.arange(start, min(start + size, total))
            place, head = np.divmod(total - 1 - numbers if backwards else numbers, self._heads)
            q = starts[place // self._stride] + place % self._stride
            yield q[q < self._capacity], head[q < self._capacity].astype(np.float64)
            start, size = start + size, min(size * 16, _LARGEST_BATCH)
