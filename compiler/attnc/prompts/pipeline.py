"""`tokenizer.json`, read without parsing its vocabulary, which can take a second."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from attnc.diagnostics import error
from attnc.textfiles import read_text

FILE = "tokenizer.json"
LARGEST_FILE = 128 << 20

_STAGES = ("normalizer", "pre_tokenizer", "post_processor", "decoder")
_SEQUENCES = ("normalizers", "pretokenizers", "processors", "decoders")
_MEMBER = re.compile(r'\s*[{,]\s*"(\w+)"\s*:\s*')
_STRING_MERGES = re.compile(r'"merges"\s*:\s*(\[)\s*"(#?)')

Stage = Mapping[str, Any]


@dataclass(frozen=True)
class Pipeline:
    """`head` has every member but `model`. `tail` is that one's text, to the end of the file."""

    path: Path
    head: Mapping[str, Any]
    tail: str

    def changed(self, **members: Any) -> Pipeline:
        return replace(self, head={**self.head, **members})

    def with_paired_merges(self) -> Pipeline:
        """genai drops `\\r` from a merge that is one string, so that it replaces another, and
        never gets past a first one that begins with `#`."""
        found = _STRING_MERGES.search(self.tail)
        if not found or not (found[2] or self.tail.find("\\r", found.end()) >= 0):
            return self
        with validating(self.path):
            merges, end = json.JSONDecoder().raw_decode(self.tail, found.start(1))
            pairs = [merge.split(" ", 1) for merge in merges if not merge.startswith("#version")]
        text = json.dumps(pairs, ensure_ascii=False)
        return replace(self, tail=self.tail[: found.start(1)] + text + self.tail[end:])

    def text(self) -> str:
        members = json.dumps(self.head, indent=2, ensure_ascii=False).removesuffix("\n}")
        return f'{members},\n  "model": {self.tail}'

    def steps(self, stage: str) -> list[Stage]:
        """The steps of a stage such as `normalizer`, with its sequences flattened."""
        return [*_flattened(self.head.get(stage))]

    def has(self, stage: str, kind: str) -> bool:
        return any(step.get("type") == kind for step in self.steps(stage))

    @property
    def algorithm(self) -> str | None:
        """Such as `BPE`, if the file says so where the `tokenizers` library does."""
        found = re.match(r'\{\s*"type"\s*:\s*"(\w+)"', self.tail)
        return found[1] if found else None

    @cached_property
    def added(self) -> dict[str, Stage]:
        """The added tokens, by their text."""
        return {token["content"]: token for token in self.head["added_tokens"]}

    @cached_property
    def size(self) -> int:
        """One more than the highest id."""
        added = (token["id"] for token in self.added.values())
        return 1 + max([*self.vocabulary.values(), *added], default=-1)

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        with validating(self.path):
            entries = json.JSONDecoder().raw_decode(self.tail)[0]["vocab"]
            if isinstance(entries, dict):
                return {text: int(n) for text, n in entries.items()}
            return {text: n for n, (text, _) in enumerate(entries)}


def read_pipeline(path: Path) -> Pipeline:
    text = read_text(path, LARGEST_FILE)
    with validating(path):
        head: dict[str, Any] = {}
        at = 0
        while (member := _MEMBER.match(text, at)) and member[1] != "model":
            head[member[1]], at = json.JSONDecoder().raw_decode(text, member.end())
        if member and head.keys() >= {"added_tokens", *_STAGES}:
            tail = text[member.end() :]
        else:  # another tool has sorted the keys, or left some out
            head = json.loads(text)
            tail = json.dumps(head.pop("model"), ensure_ascii=False) + "\n}"
        head["added_tokens"] = [
            {**token, "id": int(token["id"]), "content": str(token["content"])}
            for token in head.get("added_tokens", [])
        ]
        pipeline = Pipeline(path, head, tail)
        for stage in _STAGES:
            pipeline.steps(stage)
    return pipeline


def _flattened(step: Stage | None) -> Iterator[Stage]:
    if step is not None and step.get("type") != "Sequence":
        yield step
    elif step is not None:
        for inner in next((step[key] for key in _SEQUENCES if key in step), ()):
            yield from _flattened(inner)


@contextmanager
def validating(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
        hint = "download or copy the file again"
        raise error(f"{path} is not a valid tokenizer", hint=hint) from None
