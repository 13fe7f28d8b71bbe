"""The turns of one conversation, on a cache that keeps what they share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice, takewhile
from pathlib import Path

import numpy as np

from attnc.diagnostics import AttncError, error
from attnc.prompts.encoder import Encoder
from attnc.runtime.chat import text
from attnc.runtime.chat.sampling import Sampling
from attnc.runtime.chat.speculation import require_speculation, speculated
from attnc.runtime.genai_session import GenaiSession
from attnc.runtime.libraries import reporting
from attnc.runtime.media import marker_tokens
from attnc.runtime.session import Floats, MediaInputs


class Conversation:
    """Each turn renders every message again, since a template may rewrite the earlier ones."""

    def __init__(
        self,
        session: GenaiSession,
        system: str | None,
        sampling: Sampling,
        seed: int | None,
        speculate: bool,
    ) -> None:
        self.encoder = Encoder(session.folder)
        if system is not None and self.encoder.template is None:
            raise error(
                f"the model in {session.folder} has no chat template, so no system prompt",
                hint="put that text at the start of the prompt",
            )
        if speculate:
            require_speculation(session)
        self._messages = [] if system is None else [{"role": "system", "content": system}]
        self._reply: list[int] | None = None
        self._session, self._sampling, self._speculate = session, sampling, speculate
        self._random = np.random.default_rng(seed)
        self._capacity = session.max_length
        self._tokenizer = text.tokenizer_of(session)
        self._markers = marker_tokens(session.contract) if session.contract else frozenset()
        self._images: list[Path] = []
        self._audio: Path | None = None
        self._held: list[int] = []

    @property
    def messages(self) -> list[dict[str, str]]:
        """A reply that was not read to its end counts as far as it was read."""
        if self._reply is None or self.encoder.template is None:
            return [*self._messages]
        return [*self._messages, {"role": "assistant", "content": self.encoder.text(self._reply)}]

    def send(
        self, prompt: str, images: Sequence[Path], audio: Path | None, max_tokens: int
    ) -> Iterator[str]:
        """Runs the prompt at once, and each further step as the text is asked for."""
        if audio and self._audio:
            raise error("onnxruntime-genai takes only one clip in a conversation")
        session, files = self._session, ([*self._images, *images], self._audio or audio)
        content = text.with_placeholders(session, self.encoder, prompt, len(images), bool(audio))
        messages = [*self.messages, {"role": "user", "content": content}]
        ids, media = text.encoded(session, self.encoder, messages, *files)
        if len(ids) > self._capacity:
            raise error(
                f"the prompt has {len(ids)} tokens, and the model's capacity is {self._capacity}",
                hint="shorten it, or compile with a larger `--capacity` "
                "if the model's positions allow",
            )
        room = min(len(ids) + max_tokens, self._capacity)
        if self._speculate and len(ids) < room:
            seed = int(self._random.integers(1 << 31))
            tokens = speculated(session, ids, room, self._sampling, seed)
        else:
            tokens = self._chosen(self._run_prompt(ids, media, room))
        if self.encoder.template is not None:
            self._messages, (self._images, self._audio) = messages, files
        self._reply = []
        return self._pieces(islice(tokens, max_tokens), self._reply)

    def _run_prompt(self, ids: list[int], media: MediaInputs, room: int) -> Floats:
        session, held = self._session, self._held
        pairs = zip(held, ids[:-1], strict=False)
        kept = len([*takewhile(lambda pair: pair[0] == pair[1], pairs)])
        self._held = []  # until the step has succeeded
        if not held or room > session.max_length:
            session.shorten(2 * room if held else room)
            kept = 0
        elif self._markers & set(ids[kept:]):  # genai encodes media only in its first step
            kept = 0
        try:
            if kept < session.lengths[0]:
                session.rewind(kept)
        except AttncError:  # as for a ring that has wrapped
            session.reset()
            kept = 0
        logits = session.step([ids[kept:]], None if kept else media)
        self._held = [*ids]
        return logits

    def _chosen(self, logits: Floats) -> Iterator[int]:
        session = self._session
        while True:
            if np.isnan(logits).any():
                raise error("the model's logits hold NaN", hint="check it with `attnc verify`")
            # A reply has no features to put in a placeholder's row, and cannot send a whole block.
            logits[0, [*self._markers]] = -np.inf
            token = self._sampling.choose(logits[0], self._held, self._random)
            if token in session.stop:
                return
            yield token
            if len(self._held) == session.max_length:
                return
            held, self._held = self._held, []
            logits = session.step([[token]])
            self._held = [*held, token]

    def _pieces(self, tokens: Iterator[int], reply: list[int]) -> Iterator[str]:
        stream = self._tokenizer.create_stream()
        while reply is self._reply and (token := next(tokens, None)) is not None:
            reply.append(token)
            with reporting(f"onnxruntime-genai cannot decode token {token}"):
                piece = stream.decode(token)
            if piece:
                yield piece
