"""Random conversations: ragged batches, rewinds, blocks, and steps around every threshold."""

import contextlib

from attnc import AttncError
from attnc.runtime.media import marker_tokens
from attnc.verification.comparison import Trace

# Kernels, tiles and alignments change at powers of two.
_POWERS = [2**n for n in range(1, 12)]


class Conversation:
    """Drives a session, and keeps each row's tokens and logits as `traces`, and a `log`.

    `edges` are lengths at which the model's masks change.
    """

    def __init__(self, random, described, edges, room):
        self._random, self._contract, self._room = random, described["contract"], room
        contract, tokens = self._contract, described["tokens"]
        reserved = marker_tokens(contract) | {tokens["pad"], *tokens["stop"]}
        self._text = [token for token in range(contract["vocab"]) if token not in reserved]
        self._blocks = [] if contract["media"] else [run[0] for run in contract["block_tokens"]]
        self._edges = [*edges, *(2 * edge for edge in edges)]
        self.traces, self.log = [], []

    def play(self, session, *, batch_turns):
        """Without `batch_turns`, a batch sends several tokens only in its first step."""
        random, rows = self._random, [Trace() for _ in session.lengths]
        for _ in range(random.randint(4, 8)):
            held = max(session.lengths)
            if held and batch_turns | (len(rows) == 1) and random.random() < 0.25:
                rows = self._rewind(session, rows)
            elif not held or batch_turns or len(rows) == 1:
                self._step(session, rows, [self._size(len(row.ids)) for row in rows])
            for _ in range(random.randint(0, 4) if any(session.lengths) else 0):
                self._step(session, rows, [1] * len(rows))
        self.traces += [row for row in rows if row.logits]

    def _size(self, held):
        """A step that is as long as some threshold, or that ends at one, give or take a little."""
        random = self._random
        edge = random.choice(self._edges if self._edges and random.random() < 0.6 else _POWERS)
        size = (
            edge
            + random.randint(-2, 2)
            - (held if edge > held + 2 and random.random() < 0.5 else 0)
        )
        return max(size, 1, self._contract["prefix"] - held)

    def _step(self, session, rows, sizes):
        spare = self._room - max(session.lengths)
        if spare < 1:
            return
        step = [self._tokens(min(size, spare)) for size in sizes]
        self.log.append(f"step {[len(tokens) for tokens in step]}")
        for row, tokens, logits in zip(rows, step, session.step(step), strict=True):
            row.ids += tuple(tokens)
            row.logits[len(row.ids) - 1] = logits

    def _tokens(self, count):
        """Blocks lie anywhere between the step's first token and its last, and may touch."""
        random = self._random
        tokens = random.choices(self._text, k=count)
        for _ in range(random.randint(0, 3) if self._blocks and count > 3 else 0):
            size = min(random.choice([2, 70, 280, self._size(0)]), count - 2)
            start = random.randint(1, count - 1 - size)
            tokens[start : start + size] = [random.choice(self._blocks)] * size
        return tokens

    def _rewind(self, session, rows):
        """A session may refuse, but must then go on as if it had not been asked."""
        random = self._random
        back = [random.choice([0, 1, 2, 5, random.randint(0, len(row.ids))]) for row in rows]
        kept = [max(len(row.ids) - n, 0) for row, n in zip(rows, back, strict=True)]
        with contextlib.suppress(AttncError):
            session.rewind(kept if len(rows) > 1 else kept[0])
            self.log.append(f"rewind to {kept}")
            self.traces += [row for row in rows if row.logits]
            return [Trace(row.ids[:n]) for row, n in zip(rows, kept, strict=True)]
        return rows
