"""Conversations and plain text as the ids that transformers gives them."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from tokenizers import Tokenizer

from attnc.diagnostics import error
from attnc.prompts.pipeline import FILE
from attnc.prompts.reading import read_tokenization
from attnc.prompts.templates import Messages, Tools, render


class Encoder:
    """The tokenizer and chat template of a checkpoint or a model folder."""

    def __init__(self, folder: Path) -> None:
        if not (folder / FILE).is_file():
            raise error(
                f"{folder} has no {FILE}",
                hint="add it to the checkpoint and compile again, or feed ids to `attnc.Driver`",
            )
        self._files = read_tokenization(folder)
        self.template = self._files.template
        self.end = self._files.special_id("eos_token")
        try:
            self._tokenizer = Tokenizer.from_str(self._files.pipeline.text())
        except Exception as failure:  # the library has no narrower type
            raise error(f"{folder / FILE} is not a valid tokenizer", notes=[str(failure)]) from None
        # Training leaves these in the file, and transformers ignores them unless it is asked.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    def encode(self, messages: Messages, tools: Tools = None) -> list[int]:
        return self.opened(self.ids(self.prompt(messages, tools)))

    def prompt(self, messages: Messages, tools: Tools = None) -> str:
        """Without a template, the last message is text to complete."""
        if self.template is None:
            return str(messages[-1]["content"])
        return render(self.template, messages, self._files.special_tokens, tools)

    def ids(self, text: str) -> list[int]:
        """The ids of the text alone, with no BOS."""
        try:
            return list(self._tokenizer.encode(text, add_special_tokens=False).ids)
        except TypeError:
            hint = "set the terminal's encoding to UTF-8"
            raise error("the prompt holds bytes that are not text", hint=hint) from None

    def opened(self, ids: list[int]) -> list[int]:
        """A prompt's ids after the BOS of plain text. A template writes its own."""
        opening = [] if self.template else self._files.opening
        return ids if ids[: len(opening)] == opening else opening + ids

    def text(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(ids))

    def pieces(self, ids: Sequence[int]) -> list[str | int]:
        """Each token as the vocabulary spells it, or its id if it has none."""
        spelt = (self._tokenizer.id_to_token(n) if n >= 0 else None for n in ids)
        return [text or n for text, n in zip(spelt, ids, strict=True)]

    def spelling(self, token: int) -> str | None:
        """The text of an added token, such as an image's placeholder."""
        added = self._files.pipeline.added
        return next((text for text in added if added[text]["id"] == token), None)
