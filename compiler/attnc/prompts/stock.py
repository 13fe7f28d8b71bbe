"""Tokenizer files that give transformers' ids in stock onnxruntime-genai, as far as it can.

genai has a tokenizer and a template engine of its own, and each reads only part of these files.
What is written here means the same to transformers.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from attnc.diagnostics import Diagnostic, warning
from attnc.prompts.pipeline import FILE, Pipeline, Stage
from attnc.prompts.reading import (
    CONFIG,
    CONVENTIONS,
    OLDER_CONFIG,
    TEMPLATE,
    WORD_START,
    Tokenization,
    class_of,
)

GENAI_ONLY = "tokenizer_module.json"  # genai lays it over the config
_STRIP = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
# genai reads this part of a pattern without its slash, and has no other way to say it.
_SLASH = r"[\r\n/]*"
_ESCAPES = str.maketrans({"\r": r"\r", "\n": r"\n"})
_UNICODE_FORMS = ("NFC", "NFD", "NFKC", "NFKD")
_USE_TOKENIZERS = "encode prompts with the `tokenizers` library, as `attnc run` does"


@dataclass(frozen=True)
class Stock:
    """`texts` replace the checkpoint's files of those names. `warnings` tell what still differs."""

    texts: Mapping[str, str]
    warnings: tuple[Diagnostic, ...]


def for_stock_genai(found: Tokenization, pad: str | None) -> Stock:
    """With `pad`, the special token that genai pads with, transformers pads a batch as it does."""
    texts = {}
    scheme, has_template = _word_start_scheme(found.pipeline), found.template is not None
    pipeline = _with_digits_split(found.pipeline).with_paired_merges()
    if scheme:
        # `first` marks the start of the whole text alone. In a chat, the template can do that.
        pipeline = _with_word_starts(
            pipeline, scheme == "always" or (scheme == "first" and not has_template)
        )
    warnings = [_first_word_warning(has_template)] if scheme == "first" else []
    if pipeline != found.stored:
        texts[FILE] = pipeline.text()
    warnings += _ignored_steps(pipeline, found.template or "")

    config = _config(found) | {"padding_side": "right"}
    if pad:
        config["pad_token"] = pad
        if "pad_token" in found.older_config:
            texts[OLDER_CONFIG] = _json({**found.older_config, "pad_token": pad})
    unsplit = CONVENTIONS["unsplit_class"]
    if _marks_words(pipeline) and pipeline.algorithm == "BPE" and class_of(config) != unsplit:
        texts[GENAI_ONLY] = json.dumps({"tokenizer_class": unsplit}) + "\n"
    if found.template:
        from attnc.prompts.portable import portable  # Jinja is slow to import

        written = found.template + "".join(found.special_tokens.values())
        starts = [" ", *(text for text in pipeline.added if text in written)]
        unspaced, composes = starts * (scheme == "first"), pipeline.has("normalizer", "NFC")
        template = portable(found.template, found.special_tokens, unspaced, composes)
        # genai prefers the config's template, and transformers and genai's examples the file.
        if found.config.get("chat_template"):
            config["chat_template"] = template.text
        if config.get("chat_template") != found.template or found.has_template_file:
            texts[TEMPLATE] = template.text
        if template.lacking:
            lacking = ", ".join(template.lacking)
            message = f"onnxruntime-genai cannot render this in the chat template: {lacking}"
            hint = "a prompt that reaches it fails there: edit the template, or render it yourself"
            warnings.append(warning(message, hint=hint))
    elif found.config.get("chat_template"):
        message = f"`chat_template` in {CONFIG} has no text named `default`, so it is left out"
        warnings.append(warning(message, hint=f"save the template to use as {TEMPLATE}"))
    if config != found.config:
        texts[CONFIG] = _json(config)
    return Stock(texts, tuple(warnings))


def _json(config: Mapping[str, Any]) -> str:
    return json.dumps(config, indent=2, ensure_ascii=False) + "\n"


def _config(found: Tokenization) -> dict[str, Any]:
    """genai needs a class that it knows, and looks for special tokens nowhere else."""
    config = {key: value for key, value in found.config.items() if key != "chat_template"}
    name, pipeline = class_of(config), found.pipeline
    is_misnamed = name == CONVENTIONS["rebuilt"]["class"] and _is_byte_level(pipeline)
    is_unknown = name not in CONVENTIONS["genai_classes"]
    if pipeline.algorithm in ("BPE", None) and (is_unknown or is_misnamed):
        config["tokenizer_class"] = CONVENTIONS["plain_class"]
    for key in ("bos_token", "eos_token"):
        stated, text = config.get(key), found.special_tokens.get(key)
        if text and text != (stated.get("content") if isinstance(stated, dict) else stated):
            config[key] = text
    # Left to itself, genai goes by the class or, in its older releases, adds none.
    adds_bos = bool(found.opening)
    if config.get("add_bos_token", None if _marks_words(pipeline) else False) is not adds_bos:
        config["add_bos_token"] = adds_bos
    return config


def _is_byte_level(pipeline: Pipeline) -> bool:
    return pipeline.has("pre_tokenizer", "ByteLevel")


def _marks_words(pipeline: Pipeline) -> bool:
    """Whether it writes a space as SentencePiece does."""
    return pipeline.has("pre_tokenizer", "Metaspace") or any(
        map(_is_word_mark, pipeline.steps("normalizer"))
    )


def _is_word_mark(step: Stage) -> bool:
    replaces = step.get("pattern") == {"String": " "} and step.get("content") == WORD_START
    return replaces or step.get("prepend") == WORD_START


def _word_start_scheme(pipeline: Pipeline) -> str | None:
    """Which stretches of text between special tokens begin a word: `always`, `first` or `never`."""
    if not _marks_words(pipeline):
        return None
    for step in pipeline.steps("pre_tokenizer"):
        if step.get("type") == "Metaspace" and step.get("add_prefix_space") is not False:
            return str(step.get("prepend_scheme", "always"))
    return "always" if pipeline.has("normalizer", "Prepend") else "never"


def _with_word_starts(pipeline: Pipeline, marks: bool) -> Pipeline:
    """genai marks a word's start after every special token if the decoder has a `Strip` step, and
    otherwise never. It does not look into a nested sequence."""
    steps = pipeline.steps("decoder")
    if pipeline.has("decoder", "Metaspace"):
        spaces = {"type": "Replace", "pattern": {"String": WORD_START}, "content": " "}
        steps = [spaces, {"type": "ByteFallback"}, {"type": "Fuse"}, _STRIP]
    strips = [step for step in steps if step.get("type") == "Strip"]
    if marks or strips:
        last = strips or [{**_STRIP, "start": 0}]
        steps = [step for step in steps if step not in strips]
        steps += last if marks else [{"type": "Sequence", "decoders": last}]
        pipeline = pipeline.changed(decoder={"type": "Sequence", "decoders": steps})
    return pipeline


def _first_word_warning(has_template: bool) -> Diagnostic:
    if has_template:
        message = "outside the chat template, onnxruntime-genai will not mark a text's first word"
        hint = "chats are right; put a space before any plain text that you encode there"
    else:
        message = "onnxruntime-genai will put a word-start mark after each special token in a text"
        hint = f"keep special tokens out of the text, or {_USE_TOKENIZERS}"
    return warning(message, hint=hint)


def _with_digits_split(pipeline: Pipeline) -> Pipeline:
    """genai skips a `Digits` step, and follows the same rule written as a pattern."""
    match pipeline.steps("pre_tokenizer"):
        case [{"type": "Digits", "individual_digits": True}, {"type": "ByteLevel"} as last]:
            if last.get("add_prefix_space") is False and last.get("use_regex") is not False:
                split = {"type": "Split", "behavior": "Isolated", "invert": False}
                steps = [{**split, "pattern": {"Regex": rule}} for rule in (r"\p{N}", _WORDS)]
                steps.append({**last, "use_regex": False})
                return pipeline.changed(pre_tokenizer={"type": "Sequence", "pretokenizers": steps})
    return pipeline


def _ignored_steps(pipeline: Pipeline, template: str) -> Iterator[Diagnostic]:
    ignored = []
    if pipeline.algorithm not in ("BPE", None):
        ignored.append(f"its {pipeline.algorithm} model")
    for step in pipeline.steps("normalizer"):
        if (kind := step.get("type")) in _UNICODE_FORMS:
            where = "outside the chat template, " * (kind == "NFC" and bool(template))
            yield warning(
                f"{where}onnxruntime-genai skips the tokenizer's {kind} normaliser",
                hint=f'there, first pass text through `unicodedata.normalize("{kind}", text)`',
            )
        elif not _is_word_mark(step):
            ignored.append(f"its {kind} normaliser")
    for step in pipeline.steps("pre_tokenizer"):
        if step.get("type") not in ("ByteLevel", "Metaspace", "Split"):
            ignored.append(f"its {step.get('type')} pre-tokenizer")
        elif step.get("type") == "ByteLevel" and step.get("add_prefix_space"):
            ignored.append("the space that it puts before a text")
        elif _SLASH in str(step.get("pattern", {}).get("Regex")).translate(_ESCAPES):
            ignored.append("that `/` joins the punctuation and the line end before it")
    for text, token in pipeline.added.items():
        if token.get("lstrip") and text in template:
            ignored.append(f"that `{text}` drops the white space before it")
    if ignored:
        message = f"onnxruntime-genai does not follow all of {FILE}: {', '.join(ignored[:5])}"
        yield warning(message, hint=_USE_TOKENIZERS)
