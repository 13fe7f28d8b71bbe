"""The ids that transformers gives to the conversations of `verify`."""

from __future__ import annotations

from pathlib import Path

from attnc.prompts.templates import Messages, Tools
from attnc.runtime.libraries import reporting
from attnc.verification.prompt_ids import Prompt, prompts_of
from attnc.verification.transformers_model import quietly

_PLAIN_TEXT = "Why is the sky blue?"


def transformers_prompts(checkpoint: Path) -> tuple[Prompt, ...] | None:
    """None if the class that transformers picks does not suit the vocabulary, and loses text."""
    import transformers

    with quietly(), reporting(f"transformers cannot load the tokenizer of {checkpoint}"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint, trust_remote_code=False)
        back = tokenizer.decode(tokenizer.encode(_PLAIN_TEXT), skip_special_tokens=True)
    if back.strip().lower() != _PLAIN_TEXT.lower():
        return None

    def encode(messages: Messages, tools: Tools) -> list[int]:
        with quietly(), reporting("transformers refuses the conversation"):
            if not tokenizer.chat_template:
                return list(tokenizer.encode(messages[-1]["content"]))
            found = tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=True)
        return list(found["input_ids"])

    return prompts_of(encode, bool(tokenizer.chat_template), tokenizer.eos_token_id)
