"""A base's configs and tokenizer, as a merged adapter's own files change them."""

from __future__ import annotations

import json
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from attnc.checkpoints.licence import is_licence
from attnc.checkpoints.tokenizer import GENERATION_CONFIG, TOKENIZER_FILES
from attnc.diagnostics import AttncError
from attnc.ir.adapters import head_of
from attnc.ir.model import Model
from attnc.prompts.pipeline import FILE as TOKENIZER
from attnc.prompts.reading import CONFIG as TOKENIZER_CONFIG
from attnc.prompts.reading import read_tokenization
from attnc.textfiles import read_json

_CONFIG = "config.json"
_VOCABULARY = (TOKENIZER, "tokenizer.model", "vocab.json", "merges.txt")
_SMALL = ("", ".jinja", ".json", ".md", ".model", ".txt")


@contextmanager
def small_files(base: Path, adapter: Path | None, model: Model | None = None) -> Iterator[Path]:
    """A folder with no weights, or the base itself if there is no adapter.

    Its `config.json` has the vocabulary, the tie and the stop tokens of the adapted `model`.
    """
    if adapter is None:
        yield base
        return
    sources = _sources(base, adapter)
    with tempfile.TemporaryDirectory(prefix="attnc-", ignore_cleanup_errors=True) as scratch:
        folder = Path(scratch)
        for name, source in sources.items():
            shutil.copyfile(source, folder / name)
        try:
            if model and _CONFIG in sources:
                _update_config(folder, model, (adapter / TOKENIZER_CONFIG).is_file())
            yield folder
        except AttncError as refusal:
            named = (
                replace(d, message=_traced(d.message, folder, sources)) for d in refusal.diagnostics
            )
            raise AttncError(*named) from None


def is_small(path: Path) -> bool:
    """Whether it may be a config, a tokenizer's file, a card or a licence."""
    return (path.suffix in _SMALL or is_licence(path.name)) and path.is_file()


def _sources(base: Path, adapter: Path) -> dict[str, Path]:
    """A tokenizer's files are saved together, so those of two saves are never mixed."""
    own = {n: adapter / n for n in (*TOKENIZER_FILES, GENERATION_CONFIG) if (adapter / n).is_file()}
    replaced = set(_VOCABULARY) if own.keys() & _VOCABULARY else set()
    if TOKENIZER_CONFIG in own:
        replaced |= set(TOKENIZER_FILES) - set(_VOCABULARY)
    small = filter(is_small, base.iterdir())
    return {path.name: path for path in small if path.name not in replaced} | own


def _update_config(folder: Path, model: Model, own_tokenizer: bool) -> None:
    config = read_json(folder / _CONFIG)
    before, text = json.dumps(config), config.get("text_config")
    sections: list[dict[str, Any]] = [config, *([text] if isinstance(text, dict) else [])]
    head, stated = head_of(model.decoder), model.stated and head_of(model.stated.decoder)
    for section in sections:
        if "vocab_size" in section or section is sections[-1]:
            section["vocab_size"] = model.vocab
        if head and stated and head.weight.name != stated.weight.name:
            section["tie_word_embeddings"] = False
    if own_tokenizer and (stop := _end_token(folder)) is not None:
        listed = config.get("eos_token_id")
        listed = listed if isinstance(listed, list) else [] if listed is None else [listed]
        if stop not in listed:
            config["eos_token_id"] = [*listed, stop]
    if json.dumps(config) != before:
        (folder / _CONFIG).write_text(json.dumps(config, indent=2) + "\n", "utf-8")


def _end_token(folder: Path) -> int | None:
    """PEFT saves no config, so only the tokenizer tells that a fine-tune ends on another token."""
    if not (folder / TOKENIZER).is_file():
        return None
    found = read_tokenization(folder)
    token = found.pipeline.added.get(found.special_tokens.get("eos_token", ""))
    return int(token["id"]) if token else None


def _traced(message: str, folder: Path, sources: Mapping[str, Path]) -> str:
    for name, source in sources.items():
        message = message.replace(str(folder / name), str(source))
    return message
