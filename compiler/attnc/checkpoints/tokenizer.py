"""A checkpoint's tokenizer files, its special ids, and how it asks to be sampled."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from attnc.diagnostics import Diagnostic, error, warning
from attnc.ir.model import Model
from attnc.manifest import Tokens
from attnc.prompts.pipeline import FILE, LARGEST_FILE
from attnc.prompts.reading import CONVENTIONS, Tokenization, read_tokenization
from attnc.prompts.stock import for_stock_genai
from attnc.textfiles import read_json, read_verbatim

GENERATION_CONFIG = "generation_config.json"
CONFIGS = (GENERATION_CONFIG, "config.json")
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

_BINARY = "tokenizer.model"
# The byte 0x01, as byte-fallback and byte-level vocabularies spell it.
_CONTROL_TOKENS = ("<0x01>", "\u0101")
_PAD = "<|attnc_pad|>"
_CONVERT = "AutoTokenizer.from_pretrained(DIR).save_pretrained(DIR)"
_USUAL_TOP_K = 50  # transformers' default
_SAMPLERS_GENAI_LACKS = {"min_p": 0, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0}


@dataclass(frozen=True)
class Tokenizer:
    """`files` go into the model folder. `originals` and the chat `template` are the
    checkpoint's, before any rewriting.

    `search` and `tags` are keys of genai's config: the sampling defaults, and the ids around tool
    calls and reasoning. `padding` has the ids that either genai or transformers may pad with.
    """

    files: Mapping[str, bytes]
    tokens: Tokens
    limits: tuple[str, ...]
    warnings: tuple[Diagnostic, ...]
    originals: Mapping[str, bytes] = field(default_factory=dict)
    search: Mapping[str, float] = field(default_factory=dict)
    tags: Mapping[str, int] = field(default_factory=dict)
    padding: tuple[int, ...] = ()
    template: str | None = None


def read_tokenizer(folder: Path | None, model: Model) -> Tokenizer:
    """Without a folder, the spec's own tokens are all that is known."""
    present = [n for n in (*CONFIGS, *TOKENIZER_FILES) if folder and (folder / n).is_file()]
    paths = {name: folder / name for name in present if folder}
    stored = {name: _contents(paths[name]) for name in TOKENIZER_FILES if name in paths}
    configs = [(paths[name], read_json(paths[name])) for name in CONFIGS if name in paths]
    search, warnings = _sampling(*configs[0], model.vocab) if configs else ({}, [])
    configs += [(p, c["text_config"]) for p, c in configs if isinstance(c.get("text_config"), dict)]

    def ids(key: str) -> list[int]:
        found = (n for path, config in configs for n in _ids(path, key, config.get(key)))
        return [n for n in found if 0 <= n < model.vocab]

    # genai reads neither UTF-16 nor a byte-order mark.
    texts = {name: read_verbatim(paths[name], LARGEST_FILE) for name in stored if name != _BINARY}
    found = read_tokenization(folder) if folder and FILE in stored else None
    # A chat model's configs may name only the end of a document, and its tokenizer the turn's.
    end = found.special_id("eos_token") if found else None
    ends = [end] if end is not None and 0 <= end < model.vocab else []
    stop = list(dict.fromkeys([*ids("eos_token_id"), *ends, *model.stop_tokens]))
    bos = ids("bos_token_id")
    encoders = (model.media.image, model.media.audio) if model.media else ()
    taken = {*stop, *bos, *(encoder.token for encoder in encoders if encoder)}
    pad, limits = _pad(model, found, ids("pad_token_id"), taken)

    padding = [pad]
    if found:
        if pad == found.pipeline.size:
            found = found.with_token(_PAD)
        spelt = (text for text, token in found.pipeline.added.items() if token["id"] == pad)
        stock = for_stock_genai(found, shared := next(spelt, None))
        texts |= stock.texts
        warnings += stock.warnings
        if not shared:  # to name an ordinary token there would change the ids of text that has it
            own = found.special_id("pad_token")
            padding += ends if own is None else [own]
    elif folder:
        warnings.append(_missing(stored))
    files = stored | {name: text.encode(errors="replace") for name, text in texts.items()}
    return Tokenizer(
        files,
        Tokens(bos=bos[0] if bos else None, pad=pad, stop=stop),
        limits,
        tuple(warnings),
        originals=stored,
        search=search,
        tags=_tags(found, model.vocab) if found else {},
        padding=tuple(dict.fromkeys(padding)) if found else (),
        template=found.template if found else None,
    )


def _contents(path: Path) -> bytes:
    if path.stat().st_size > LARGEST_FILE:
        raise error(f"{path} is larger than the limit of {LARGEST_FILE >> 20} MiB")
    return path.read_bytes()


def _ids(path: Path, key: str, value: Any) -> list[int]:
    values = [] if value is None else value if isinstance(value, list) else [value]
    if not all(type(n) is int for n in values):
        raise error(f"`{key}` in {path} is not a token id or a list of them", hint="correct it")
    return values


def _missing(files: Mapping[str, bytes]) -> Diagnostic:
    if "tokenizer.model" in files or "vocab.json" in files:
        return warning(
            f"the checkpoint has no {FILE}, so the model runs on token ids but not on text",
            hint=f"with transformers and sentencepiece, `{_CONVERT}` writes it; then compile again",
        )
    lacks = f"no {FILE}" if files else "no tokenizer files"
    hint = "copy them into the checkpoint and compile again; token ids work without them"
    return warning(f"the checkpoint has {lacks}", hint=hint)


def _sampling(
    path: Path, config: Mapping[str, Any], vocab: int
) -> tuple[dict[str, float], list[Diagnostic]]:
    search: dict[str, float] = {}
    ranges = {"temperature": math.inf, "top_k": math.inf, "top_p": 1, "repetition_penalty": 100}
    for key, most in ranges.items():
        if (value := config.get(key)) is None:
            continue
        if type(value) not in (int, float) or not math.isfinite(value) or value > most:
            raise error(f"`{key}` in {path} is not a number in its range", hint="correct it")
        if key == "top_k":  # other servers write -1 for no limit
            search[key] = min(max(int(value), 0), vocab)
        elif value > 0:
            search[key] = value
    if config.get("do_sample") is not True or config.get("temperature") == 0:
        return search, []
    search = {"do_sample": True, "top_k": min(_USUAL_TOP_K, vocab), **search}
    lost = (key for key, off in _SAMPLERS_GENAI_LACKS.items() if config.get(key) not in (None, off))
    return search, [warning(f"onnxruntime-genai has no `{key}`, which {path} sets") for key in lost]


def _tags(found: Tokenization, vocab: int) -> dict[str, int]:
    added = {text: token["id"] for text, token in found.pipeline.added.items()}
    spellings = ((key, text) for key, texts in CONVENTIONS["tags"].items() for text in texts[::-1])
    return {key: added[text] for key, text in spellings if 0 <= added.get(text, -1) < vocab}


def _pad(
    model: Model, found: Tokenization | None, declared: list[int], taken: set[int]
) -> tuple[int, tuple[str, ...]]:
    """genai masks the pad id wherever a prompt has it, so prompts must never hold it."""
    if model.pad_token is not None:
        if model.pad_token in taken:
            raise error(
                f"`pad_token` is {model.pad_token}, which starts or stops a text or marks media",
                model.span,
                "name a token that no prompt holds",
            )
        return model.pad_token, ()

    def usable(token: int) -> bool:
        return token not in taken and 0 <= token < model.vocab

    if found and (pad := next(filter(usable, _unused(found, declared, model.vocab)), -1)) >= 0:
        return pad, ()
    rare = declared
    if found:
        ordinary = found.pipeline.vocabulary
        rare = [ordinary[text] for text in _CONTROL_TOKENS if text in ordinary]
        # A fine-tune's own tokens come last, so these are taken from the base vocabulary.
        rare += sorted(ordinary.values(), reverse=True)[: len(taken) + 1]
    pad = next(filter(usable, [*rare, *range(model.vocab - 1, -1, -1)[: len(taken) + 1]]), 0)
    return pad, (
        f"No token is known to be unused, so {pad} is the pad id. onnxruntime-genai takes that id "
        "for padding wherever a batch's prompt holds it. `pad_token` in the spec names another.",
    )


def _unused(found: Tokenization, declared: list[int], vocab: int) -> Iterator[int]:
    """Ids that no prompt holds, from best to worst.

    Other special tokens are not among them, even reserved ones: fine-tunes give those a meaning.
    """
    pipeline, names = found.pipeline, found.special_tokens
    written = [found.template or "", names.get("bos_token", ""), names.get("eos_token", "")]
    special = {token["id"]: text for text, token in pipeline.added.items() if token.get("special")}
    free = {n: text for n, text in special.items() if not any(text in used for used in written)}
    yield from (
        n for n in (*declared, found.special_id("pad_token")) if n is not None and n in free
    )
    yield from (n for n in free if re.fullmatch(r"\W*pad\W*", free[n], re.IGNORECASE))

    ordinary = pipeline.vocabulary
    if (
        len({*ordinary.values(), *(token["id"] for token in pipeline.added.values())})
        == pipeline.size
    ):
        yield pipeline.size  # a row of the table that no text maps to, and that a new token can
    if pipeline.size < vocab:
        yield vocab - 1
    never = "\xff" if pipeline.has("pre_tokenizer", "ByteLevel") else "<0xFF>"
    if never in ordinary:
        yield ordinary[never]  # UTF-8 has no such byte
    yield from (n for n in free if re.fullmatch(r"\W*unk\W*", free[n], re.IGNORECASE))
