"""Whether a folder's tokenizer and chat template give the checkpoint's token ids."""

from __future__ import annotations

import json
import math
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from attnc.diagnostics import AttncError
from attnc.prompts.encoder import Encoder
from attnc.prompts.templates import Messages
from attnc.runtime.chat.text import tokenizer_of
from attnc.runtime.genai_session import GenaiSession
from attnc.runtime.libraries import reporting
from attnc.verification.results import Outcome, refusal_note

Encode = Callable[[Messages], list[int]]

SCENARIO = "prompt ids"
_ACCENTS = "Grüße aus dem café! Привет, 你好 👋"
_CONVERSATIONS: dict[str, Sequence[tuple[str, str]]] = {
    "one turn": [("user", "Why is the sky blue?")],
    "a system prompt": [("system", "Answer briefly."), ("user", "What's 12 + 345?")],
    "several turns": [
        ("user", "Name a colour."),
        ("assistant", "Blue, like the sea."),
        ("user", 'And "another" one?\n\n- Not red\n- Not green'),
    ],
    "non-ASCII text": [("user", _ACCENTS)],
    "white space around a turn": [("user", "Hello \n"), ("assistant", " Hi."), ("user", "Bye.")],
}


@dataclass(frozen=True)
class Prompt:
    """A conversation and its right ids. Without a template, its last message is plain text."""

    name: str
    messages: Messages
    ids: Sequence[int]
    is_chat: bool


def prompts_of(encode: Encode, is_chat: bool) -> tuple[Prompt, ...]:
    """A template may refuse some conversations, such as those with a system prompt."""
    found = []
    for name, turns in _CONVERSATIONS.items():
        messages = [{"role": role, "content": content} for role, content in turns]
        try:
            found.append(Prompt(name, messages, encode(messages), is_chat))
        except AttncError:
            continue
    return tuple(found)


def compare_prompts(
    session: GenaiSession, prompts: Sequence[Prompt], notes: list[str]
) -> Iterator[Outcome]:
    """One row, whose error is the number of conversations that get other ids."""
    if not prompts:
        return
    try:
        encoder, stock = Encoder(session.folder), _stock(session, prompts[0].is_chat)
        ways = {"onnxruntime-genai": stock, "`attnc run`": encoder.encode}
        if session.contract is None:
            del ways["`attnc run`"]
        wrong = {
            prompt.name: f"{who} {difference}"
            for who, encode in reversed(ways.items())
            for prompt in prompts
            if (difference := _difference(encoder, encode(prompt.messages), prompt.ids))
        }
        notes += _unnormalised(encoder, stock)
    except AttncError as refusal:
        notes.append(refusal_note(SCENARIO, refusal))
        yield Outcome(SCENARIO, "genai", 0, math.inf, 0.0, 0.0)
        return
    notes += [f"In `{SCENARIO}`, with {name}, {how}." for name, how in wrong.items()][:1]
    positions = sum(len(prompt.ids) for prompt in prompts)
    yield Outcome(SCENARIO, "genai", positions, len(wrong), 0.0, 1 - len(wrong) / len(prompts))


def _stock(session: GenaiSession, is_chat: bool) -> Encode:
    tokenizer = tokenizer_of(session)

    def encode(messages: Messages) -> list[int]:
        with reporting("onnxruntime-genai cannot encode a conversation"):
            text = messages[-1]["content"]
            if is_chat:
                text = tokenizer.apply_chat_template(
                    messages=json.dumps(messages), add_generation_prompt=True
                )
            tokenizer.update_options(add_special_tokens="false" if is_chat else "true")
            ids: list[int] = tokenizer.encode(text).tolist()
        return ids

    return encode


def _difference(encoder: Encoder, got: Sequence[int], want: Sequence[int]) -> str | None:
    if list(got) == list(want):
        return None
    pairs = enumerate(zip(got, want, strict=False))
    at = next((n for n, (a, b) in pairs if a != b), min(len(got), len(want)))
    ours, theirs = (encoder.pieces(ids[at : at + 4]) for ids in (got, want))
    return f"gives {ours} at token {at}, and the reference {theirs}"


def _unnormalised(encoder: Encoder, stock: Encode) -> Iterator[str]:
    """No file can mend this in genai, so it is told and does not fail."""
    texts = (_ACCENTS, unicodedata.normalize("NFD", _ACCENTS))
    joined, apart = ([{"role": "user", "content": text}] for text in texts)
    if encoder.ids(texts[0]) == encoder.ids(texts[1]) and stock(joined) != stock(apart):
        yield (
            "onnxruntime-genai skips the tokenizer's Unicode normaliser, so an accent that is a "
            "character of its own gets other ids. Normalise text before you encode it."
        )
