"""Whether a folder's tokenizer and chat template give the checkpoint's token ids."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from attnc.diagnostics import AttncError
from attnc.prompts.encoder import Encoder
from attnc.prompts.templates import Messages, Tools
from attnc.runtime.chat.text import tokenizer_of
from attnc.runtime.genai_session import GenaiSession
from attnc.runtime.libraries import reporting
from attnc.verification.results import Outcome, refusal_note

Encode = Callable[[Messages, Tools], list[int]]

SCENARIO = "prompt ids"
_STOPS = "stop tokens"


@dataclass(frozen=True)
class Prompt:
    """A conversation and its right ids. Without a template, its last message is plain text.

    `end` is the token that the reference's tokenizer ends a reply with.
    """

    name: str
    messages: Messages
    tools: Tools
    ids: Sequence[int]
    is_chat: bool
    end: int | None


def prompts_of(encode: Encode, is_chat: bool, end: int | None = None) -> tuple[Prompt, ...]:
    """A template may refuse some conversations, such as those with a system prompt."""
    found = []
    for name, given in json.loads(Path(__file__).with_name("chats.json").read_bytes()).items():
        messages, tools = given["messages"], given.get("tools")
        if is_chat or not given.get("needs_template"):
            with suppress(AttncError):
                found.append(Prompt(name, messages, tools, encode(messages, tools), is_chat, end))
    return tuple(found)


def compare_prompts(
    session: GenaiSession, prompts: Sequence[Prompt], notes: list[str]
) -> Iterator[Outcome]:
    """One row, whose error is the number of conversations that get other ids.

    Another fails a folder whose replies would never stop.
    """
    with suppress(AttncError):  # a folder without a tokenizer names no end
        yield from _stops(session, Encoder(session.folder), prompts, notes)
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
            if (difference := _difference(encoder, encode, prompt))
        }
    except AttncError as refusal:
        notes.append(refusal_note(SCENARIO, refusal))
        yield Outcome(SCENARIO, "genai", 0, math.inf, 0.0, 0.0)
        return
    notes += [f"In `{SCENARIO}`, with {name}, {how}." for name, how in wrong.items()][:1]
    positions = sum(len(prompt.ids) for prompt in prompts)
    yield Outcome(SCENARIO, "genai", positions, len(wrong), 0.0, 1 - len(wrong) / len(prompts))


def _stops(
    session: GenaiSession, encoder: Encoder, prompts: Sequence[Prompt], notes: list[str]
) -> Iterator[Outcome]:
    end = next((prompt.end for prompt in prompts if prompt.end is not None), encoder.end)
    if end is not None and end not in session.stop and end < session.config["model"]["vocab_size"]:
        notes.append(
            f"The tokenizer ends a reply with {encoder.pieces([end])[0]!r}, and onnxruntime-genai "
            f"would carry on after it. Add {end} to `eos_token_id` in genai_config.json."
        )
        yield Outcome(_STOPS, "genai", 0, 1, 0.0, 0.0)


def _stock(session: GenaiSession, is_chat: bool) -> Encode:
    tokenizer = tokenizer_of(session)

    def encode(messages: Messages, tools: Tools) -> list[int]:
        with reporting("onnxruntime-genai cannot encode a conversation"):
            text = messages[-1]["content"]
            if is_chat:
                given = {"tools": json.dumps(tools)} if tools else {}
                text = tokenizer.apply_chat_template(
                    messages=json.dumps(messages), add_generation_prompt=True, **given
                )
            tokenizer.update_options(add_special_tokens="false" if is_chat else "true")
            ids: list[int] = tokenizer.encode(text).tolist()
        return ids

    return encode


def _difference(encoder: Encoder, encode: Encode, prompt: Prompt) -> str | None:
    try:
        got, want = encode(prompt.messages, prompt.tools), prompt.ids
    except AttncError as refusal:
        return f"fails ({refusal.diagnostics[0].message})"
    if list(got) == list(want):
        return None
    pairs = enumerate(zip(got, want, strict=False))
    at = next((n for n, (a, b) in pairs if a != b), min(len(got), len(want)))
    ours, theirs = (encoder.pieces(ids[at : at + 4]) for ids in (got, want))
    return f"gives {ours} at token {at}, and the reference {theirs}"
