"""What a cache holds, and so which steps and rewinds would be right. It runs no model."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from attnc.diagnostics import error
from attnc.manifest import Contract, StateEntry
from attnc.runtime import images
from attnc.runtime.session import Array, Rows, whole_number


@dataclass(frozen=True)
class Ring:
    """Keeps the last `slots` positions written. A query needs `reach`, its own included."""

    slots: int
    reach: int


@dataclass(frozen=True)
class Rules:
    vocab: int
    max_length: int
    rings: tuple[Ring, ...] = ()
    blocks: tuple[frozenset[int], ...] = ()
    prefix: int = 0
    rows_start_together: bool = True
    recurrent: bool = False  # some state is replaced by each step, so there is no way back
    refused: frozenset[int] = frozenset()  # placeholders of media that the model does not take


def rules_of(contract: Contract, max_length: int, *, wrapped_rewinds: bool) -> Rules:
    """Without `wrapped_rewinds`, a ring that has wrapped allows no rewind but to 0."""
    rings = (
        Ring(state["shape"][1], _reach(state) if wrapped_rewinds else max_length)
        for state in contract["states"]
        if state["update"] == "ring"
    )
    blocks = tuple(map(frozenset, contract["block_tokens"]))
    if (media := contract["media"]) and images.described(media)["spatial"]:
        blocks += (frozenset([media["image_token"]]),)  # its positions are counted as a whole
    return Rules(
        vocab=contract["vocab"],
        max_length=max_length,
        rings=tuple(dict.fromkeys(rings)),
        blocks=blocks,
        prefix=contract["prefix"],
        # A mask would show an empty row beside a started one as padding on the left.
        rows_start_together=contract["io"] == "genai",
        recurrent=any(state["update"] == "replace" for state in contract["states"]),
        refused=frozenset(contract.get("refused_tokens", ())),
    )


def _reach(ring: StateEntry) -> int:
    """A reach beyond the slots stops every rewind once the ring has wrapped."""
    return ring["reach"] if ring["rewindable"] and ring["reach"] else ring["shape"][1] + 1


class SequenceState:
    """Each row's tokens, and how far its cache has ever been written."""

    def __init__(self, rules: Rules, batch: int) -> None:
        if (batch := whole_number("batch", batch)) < 1:
            raise error(f"a batch of {batch} has no rows", hint="ask for 1 or more")
        self.rules = rules
        self.tokens: list[list[int]] = [[] for _ in range(batch)]
        # Padding, and tokens that a rewind has since dropped, took ring slots too.
        self._written = [0] * batch
        self._torn = [False] * batch

    @property
    def lengths(self) -> tuple[int, ...]:
        return tuple(map(len, self.tokens))

    def checked(self, rows: Rows) -> list[list[int]]:
        """The step as plain lists, if it would be right."""
        try:
            step = [[operator.index(token) for token in row] for row in rows]
        except TypeError:
            raise error(
                "a step is one list of token ids for each row", hint="write it like [[1, 2, 3]]"
            ) from None
        if len(step) != len(self.tokens):
            raise error(
                f"the batch has {len(self.tokens)} rows, and the step has tokens for {len(step)}",
                hint=f"start a new batch with `reset(batch={len(step)})`",
            )
        if any(self._torn):
            raise error(
                "a step that failed may have overwritten keys in a ring cache",
                hint="call `reset()` and send the sequence again",
            )
        width = max(map(len, step))
        for index, row in enumerate(step):
            self._check_tokens(index, row)
            self._check_room(index, len(row), width)
            self._check_blocks(index, row, width)
        return step

    def begin(self, width: int) -> None:
        """Call before the model runs: a step that fails half way has written too."""
        for index, length in enumerate(self.lengths):
            self._written[index] = max(self._written[index], length + width)
            self._torn[index] = not self._holds_keys_for(length, length + width)

    def finish(self, step: Rows) -> None:
        for tokens, row in zip(self.tokens, step, strict=True):
            tokens.extend(row)
        self._torn = [False] * len(step)

    def rewind(self, length: int | Sequence[int] | Array) -> None:
        given = length.tolist() if isinstance(length, np.ndarray) else length
        each = given if isinstance(given, Sequence) and not isinstance(given, str) else None
        each = [given] * len(self.tokens) if each is None else each
        lengths = [whole_number("length", kept) for kept in each]
        if len(lengths) != len(self.tokens):
            raise error(f"give one length, or one for each of the {len(self.tokens)} rows")
        for index, kept in enumerate(lengths):
            self._check_rewind(index, kept)
        if self.rules.rows_start_together and any(lengths) and not all(lengths):
            raise error(
                "this model cannot empty one row of a batch and keep another",
                hint="keep a token in each row, or compile with `--io explicit`",
            )
        for index, kept in enumerate(lengths):
            del self.tokens[index][kept:]
            if kept == 0:
                self._written[index], self._torn[index] = 0, False

    def _holds_keys_for(self, position: int, written: int) -> bool:
        return position == 0 or all(
            max(position - ring.reach + 1, 0) >= written - ring.slots for ring in self.rules.rings
        )

    def _check_tokens(self, index: int, row: list[int]) -> None:
        if not row:
            raise error(f"row {index} of the step is empty", hint="give each row a token")
        for token in (min(row), max(row)):
            if not 0 <= token < self.rules.vocab:
                raise error(f"token id {token} is outside the vocabulary of {self.rules.vocab}")
        # One alone is let through, because sampling can produce it.
        if len(row) > 1 and (found := self.rules.refused.intersection(row)):
            raise error(
                f"token {min(found)} is the placeholder of a medium that this model does not take",
                hint="take it out of the prompt; a build with `--text-only` takes no images",
            )

    def _check_room(self, index: int, count: int, width: int) -> None:
        length, limit = len(self.tokens[index]), self.rules.max_length
        if length + count > limit:
            raise error(
                f"row {index} would hold {length + count} tokens, and there is room for {limit}",
                hint="send fewer, or raise `max_length` or the model's `--capacity`",
            )
        if length + width > limit:
            raise error(
                f"row {index} is padded to the step's {width} tokens, and has room for "
                f"{limit - length}",
                hint="send the longest row in shorter steps",
            )

    def _check_blocks(self, index: int, row: list[int], width: int) -> None:
        held = self.tokens[index]
        if len(held) + len(row) < self.rules.prefix:
            raise error(
                f"row {index} ends inside the prefix block of {self.rules.prefix} tokens",
                hint="send the whole prefix in the first step",
            )
        whole = "send each block in one step, with the token that follows it"
        for block in self.rules.blocks:
            if held and held[-1] in block and row[0] in block:
                raise error(f"row {index} continues a block from an earlier step", hint=whole)
            # One lone block token is let through, because sampling can produce it.
            if width > 1 and row[-1] in block:
                raise error(f"row {index} ends inside a block, such as an image", hint=whole)

    def _check_rewind(self, index: int, kept: int) -> None:
        held = self.tokens[index]
        if not 0 <= kept <= len(held):
            raise error(f"cannot rewind to {kept} tokens: row {index} holds {len(held)}")
        if kept in (0, len(held)):
            return
        if self.rules.recurrent:
            raise error(
                f"cannot rewind row {index} to {kept} tokens: a recurrent or convolution state "
                "keeps no earlier version of itself",
                hint="rewind to 0 and send the tokens again",
            )
        around = {held[kept - 1], held[kept]}
        if kept < self.rules.prefix or any(around <= block for block in self.rules.blocks):
            raise error(
                f"rewinding row {index} to {kept} tokens would cut a block",
                hint="rewind to before the block, or to after it",
            )
        if not self._holds_keys_for(kept, self._written[index]):
            raise error(
                f"cannot rewind row {index} to {kept} tokens: its ring cache has wrapped too far",
                hint="rewind to 0 and send the tokens again, or compile with `needs = [rewind]`",
            )
