"""A checkpoint's tokenizer files, and the ids that start, stop and pad a sequence."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from attnc.diagnostics import Diagnostic, error, warning
from attnc.ir.model import Model
from attnc.manifest import Tokens
from attnc.textfiles import read_json

CONFIGS = ("generation_config.json", "config.json")
TOKENIZER_FILES = (
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
)

LARGEST_FILE = 128 << 20
# The byte 0x01, as byte-fallback and byte-level vocabularies spell it.
_CONTROL_TOKENS = ("<0x01>", "\u0101")


@dataclass(frozen=True)
class Tokenizer:
    """`files` go into the model folder unchanged."""

    files: Mapping[str, bytes]
    tokens: Tokens
    limits: tuple[str, ...]
    warnings: tuple[Diagnostic, ...]


def read_tokenizer(folder: Path | None, model: Model) -> Tokenizer:
    """Without a folder, the spec's own stop tokens are all that is known."""
    present = [n for n in (*CONFIGS, *TOKENIZER_FILES) if folder and (folder / n).is_file()]
    paths = {name: folder / name for name in present if folder}
    files = {name: _contents(paths[name]) for name in TOKENIZER_FILES if name in paths}
    configs = [(paths[name], read_json(paths[name])) for name in CONFIGS if name in paths]
    configs += [(p, c["text_config"]) for p, c in configs if isinstance(c.get("text_config"), dict)]

    def ids(key: str) -> list[int]:
        found = (n for path, config in configs for n in _ids(path, key, config.get(key)))
        return [n for n in found if 0 <= n < model.vocab]

    stop = list(dict.fromkeys([*ids("eos_token_id"), *model.stop_tokens]))
    bos = ids("bos_token_id")
    encoders = (model.media.image, model.media.audio) if model.media else ()
    taken = {*stop, *bos, *(encoder.token for encoder in encoders if encoder)}
    candidates = _pad_candidates(paths, files, ids("pad_token_id"), model.vocab)
    pad, safe = next(((n, s) for n, s in candidates if n not in taken), (model.vocab - 1, False))

    limits = []
    if not safe:
        limits.append(
            f"No token is known to be reserved, so {pad} is the pad id. "
            "onnxruntime-genai takes that id for padding wherever a prompt holds it."
        )
    warnings = []
    if folder and "tokenizer.json" not in files:
        lacks = "no tokenizer.json" if files else "no tokenizer files"
        hint = "copy them into the model folder to run it on text; token ids work without them"
        warnings.append(warning(f"the checkpoint has {lacks}", hint=hint))
    tokens = Tokens(bos=bos[0] if bos else None, pad=pad, stop=stop)
    return Tokenizer(files, tokens, tuple(limits), tuple(warnings))


def _contents(path: Path) -> bytes:
    if path.stat().st_size > LARGEST_FILE:
        raise error(f"{path} is larger than the limit of {LARGEST_FILE >> 20} MiB")
    return path.read_bytes()


def _ids(path: Path, key: str, value: Any) -> list[int]:
    values = [] if value is None else value if isinstance(value, list) else [value]
    if not all(type(n) is int for n in values):
        raise error(f"`{key}` in {path} is not a token id or a list of them", hint="correct it")
    return values


def _pad_candidates(
    paths: Mapping[str, Path], files: Mapping[str, bytes], declared: list[int], vocab: int
) -> Iterator[tuple[int, bool]]:
    """Ids from best to worst, each with whether text is sure not to produce it.

    genai masks the pad id wherever a prompt has it, so it must be a token that prompts never hold.
    """
    if "tokenizer.json" not in files:
        yield from ((n, False) for n in declared)
    else:
        path = paths["tokenizer.json"]
        config = paths.get("tokenizer_config.json")
        settings = read_json(config) if config else {}
        # What the chat template writes, and what the tokenizer adds by itself, is in prompts.
        used = json.dumps(
            [settings.get(key) for key in ("chat_template", "bos_token", "eos_token")],
            ensure_ascii=False,
        ) + "".join(files[name].decode(errors="replace") for name in files if "template" in name)
        added = _added_tokens(path, files["tokenizer.json"])
        free = {n: text for n, (text, special) in added.items() if special and text not in used}
        free = {n: free[n] for n in sorted(free, reverse=True) if 0 <= n < vocab}
        yield from ((n, True) for n in declared if n in free)
        for pattern in (r"\W*pad\W*", r".*(reserved|unused|placeholder).*", r".*"):
            yield from ((n, True) for n in free if re.fullmatch(pattern, free[n], re.IGNORECASE))

        ordinary = _vocabulary(path, files["tokenizer.json"])
        if ordinary and max(*ordinary.values(), *added, 0) < vocab - 1:
            yield vocab - 1, True  # a row of the table that no text maps to
        controls = (ordinary[text] for text in _CONTROL_TOKENS if text in ordinary)
        yield from ((n, False) for n in controls if 0 <= n < vocab)
    yield from ((n, False) for n in reversed(range(vocab)))


def _added_tokens(path: Path, data: bytes) -> dict[int, tuple[str, bool]]:
    """Parses just this list, because the vocabulary after it can take a second."""
    start = re.search(rb'"added_tokens"\s*:\s*', data)
    try:
        if start:
            tokens = json.JSONDecoder().raw_decode(data[start.end() :].decode())[0]
        else:
            tokens = json.loads(data).get("added_tokens", [])
        return {int(t["id"]): (str(t["content"]), bool(t.get("special"))) for t in tokens}
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
        raise _broken(path) from None


def _vocabulary(path: Path, data: bytes) -> dict[str, int]:
    try:
        entries: Any = json.loads(data)["model"]["vocab"]
        if isinstance(entries, dict):
            return {text: int(n) for text, n in entries.items()}
        return {text: n for n, (text, _) in enumerate(entries)}
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        raise _broken(path) from None


def _broken(path: Path) -> Exception:
    return error(f"{path} is not a valid tokenizer", hint="download or copy the file again")
