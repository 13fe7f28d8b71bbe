"""A folder's tokenizer files, combined as transformers combines them."""

from __future__ import annotations

import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path
from typing import Any

from attnc.prompts import pipeline as tokenizer_json
from attnc.prompts.pipeline import Pipeline, read_pipeline, validating
from attnc.textfiles import read_json, read_text

CONVENTIONS = tomllib.loads(Path(__file__).with_name("conventions.toml").read_text("utf-8"))
CONFIG = "tokenizer_config.json"
TEMPLATE = "chat_template.jinja"
PROCESSOR_TEMPLATE = "chat_template.json"
OLDER_CONFIG = "special_tokens_map.json"
WORD_START = "\u2581"

_FLAGS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
_TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")


@dataclass(frozen=True)
class Tokenization:
    """All that decides a prompt's ids.

    `stored` is tokenizer.json, and `pipeline` is what transformers makes of it. `config` is
    tokenizer_config.json. `special_tokens` are a template's variables, such as `bos_token`.
    """

    stored: Pipeline
    pipeline: Pipeline
    config: Mapping[str, Any]
    special_tokens: Mapping[str, str]
    template: str | None
    has_template_file: bool
    older_config: Mapping[str, Any]

    def special_id(self, name: str) -> int | None:
        """The id of a token such as `eos_token`."""
        token = self.pipeline.added.get(self.special_tokens.get(name, ""))
        return int(token["id"]) if token else None

    def with_token(self, text: str) -> Tokenization:
        """With one more special token, whose id is the next."""
        token = {"id": self.pipeline.size, "content": text, **_FLAGS, "special": True}
        tokens = [*self.pipeline.head["added_tokens"], token]
        return replace(self, pipeline=self.pipeline.changed(added_tokens=tokens))

    @property
    def opening(self) -> list[int]:
        """The ids before a text that has no template, such as a BOS."""
        steps = self.pipeline.steps("post_processor")
        if not steps and self.config.get("add_bos_token") is True:
            return [] if (bos := self.special_id("bos_token")) is None else [bos]
        with validating(self.stored.path):
            return [
                int(number)
                for step in steps
                for piece in takewhile(lambda p: "SpecialToken" in p, step.get("single", ()))
                for number in step["special_tokens"][piece["SpecialToken"]["id"]]["ids"]
            ]


def read_tokenization(folder: Path) -> Tokenization:
    """The folder must have a tokenizer.json. Every other file is optional."""
    stored = read_pipeline(folder / tokenizer_json.FILE)
    config = _json(folder / CONFIG)
    # transformers reads the older file only beside an older config, and then prefers it.
    older = _json(folder / OLDER_CONFIG)
    defaults = CONVENTIONS["defaults"].get(class_of(config), {})
    is_new = "added_tokens_decoder" in config
    settings = {**older, **defaults, **config} if is_new else {**defaults, **config, **older}
    if isinstance(extra := settings.get("extra_special_tokens"), dict):
        settings |= extra
    named = {key: _spelling(value) for key, value in settings.items() if key.endswith("_token")}
    special = {key: text for key, text in named.items() if text and key.isidentifier()}

    pipeline = stored.changed(added_tokens=[*_added_tokens(stored, settings, special)])
    if _is_rebuilt(stored, config, _json(folder / "config.json")):
        pipeline = _with_word_starts(pipeline, config)
    template = _template(folder, config)
    has_file = (folder / TEMPLATE).is_file()
    return Tokenization(stored, pipeline, config, special, template, has_file, older)


def class_of(config: Mapping[str, Any]) -> str:
    return str(config.get("tokenizer_class")).removesuffix("Fast")


def _json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def _spelling(token: object) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def _template(folder: Path, config: Mapping[str, Any]) -> str | None:
    if (folder / TEMPLATE).is_file():
        return read_text(folder / TEMPLATE) or None
    found = config.get("chat_template") or _json(folder / PROCESSOR_TEMPLATE).get("chat_template")
    if isinstance(found, list):
        found = {str(e.get("name")): e.get("template") for e in found if isinstance(e, dict)}
    if isinstance(found, dict):
        found = found.get("default")
    return found if found and isinstance(found, str) else None


def _added_tokens(
    stored: Pipeline, settings: Mapping[str, Any], special: Mapping[str, str]
) -> Iterator[Mapping[str, Any]]:
    """A token that only the config lists, or calls special, is never split either."""
    yield from stored.head["added_tokens"]
    known = set(stored.added)
    listed = settings.get("added_tokens_decoder")
    for number, token in listed.items() if isinstance(listed, dict) else ():
        text = _spelling(token)
        if text and text not in known and number.isdecimal() and isinstance(token, dict):
            known.add(text)
            flags = {key: token.get(key) is True for key in (*_FLAGS, "special")}
            yield {"id": int(number), "content": text, **flags}
    lists = (settings[key] for key in _TOKEN_LISTS if isinstance(settings.get(key), list))
    texts = [*special.values(), *(_spelling(token) for tokens in lists for token in tokens)]
    for text in dict.fromkeys(texts):
        if text and text not in known and text in stored.vocabulary:
            yield {"id": stored.vocabulary[text], "content": text, **_FLAGS, "special": True}


def _is_rebuilt(stored: Pipeline, config: Mapping[str, Any], model: Mapping[str, Any]) -> bool:
    rule = CONVENTIONS["rebuilt"]
    is_named = class_of(config) == rule["class"] and model.get("model_type") in rule["model_types"]
    return is_named and not stored.has("pre_tokenizer", "ByteLevel")


def _with_word_starts(pipeline: Pipeline, config: Mapping[str, Any]) -> Pipeline:
    scheme = "always" if config.get("legacy") else "first"
    if config.get("add_prefix_space") is False:
        scheme = "never"
    marks = {"type": "Metaspace", "replacement": WORD_START, "prepend_scheme": scheme}
    return pipeline.changed(normalizer=None, pre_tokenizer={**marks, "split": False})
