"""Settings that override a spec, and the spellings that specs and flags share."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from typing import Literal, TypedDict, TypeVar, get_args

from attnc.diagnostics import Span, did_you_mean, error

Provider = Literal["cpu", "cuda"]
DType = Literal["f32", "f16", "bf16"]
StateType = Literal["f32", "f16", "bf16", "int8"]
StateUpdate = Literal["append", "scatter", "ring", "replace"]
Quant = Literal["none", "int4", "int4_small", "int8", "int8_fast"]
Form = Literal["internal", "external", "maskless", "gqa"]
FormRequest = Literal["auto", "internal", "external", "maskless", "gqa"]
Logits = Literal["last", "all"]
Io = Literal["genai", "explicit"]
Need = Literal["beams", "rewind", "graph_capture", "engine", "speculation", "scoring"]
Scores = Literal["raw", "capped", "masked", "softmax"]
StrPath = str | os.PathLike[str]

PROVIDERS: tuple[Provider, ...] = get_args(Provider)
DTYPES: tuple[DType, ...] = get_args(DType)
QUANTS: tuple[Quant, ...] = get_args(Quant)
FOUR_BIT_QUANTS: tuple[Quant, ...] = ("int4", "int4_small")
FORMS: tuple[FormRequest, ...] = get_args(FormRequest)
LOGITS: tuple[Logits, ...] = get_args(Logits)
CACHE_DTYPES: tuple[StateType, ...] = get_args(StateType)
IOS: tuple[Io, ...] = get_args(Io)
NEEDS: tuple[Need, ...] = get_args(Need)
SCORES: tuple[Scores, ...] = get_args(Scores)

CHOICES: Mapping[str, Sequence[str]] = {
    "form": FORMS,
    "provider": PROVIDERS,
    "dtype": DTYPES,
    "quant": QUANTS,
    "cache_dtype": CACHE_DTYPES,
    "logits": LOGITS,
    "io": IOS,
}

DTYPE_BYTES: Mapping[StateType, int] = {"f32": 4, "f16": 2, "bf16": 2, "int8": 1}

_OTHER_SPELLINGS = {
    "fp32": "f32",
    "float32": "f32",
    "fp16": "f16",
    "float16": "f16",
    "bfloat16": "bf16",
}
_Choice = TypeVar("_Choice", bound=str)


class Options(TypedDict, total=False):
    """Keyword arguments of every function that plans a spec. Each is the flag of that name.

    `None` means not given. `without` names optimisations to switch off, for debugging. `needs` add
    to the spec's.
    """

    target: str | None
    form: str | None
    ort: str | None
    genai: str | None
    opset: int | None
    provider: str | None
    dtype: str | None
    quant: str | None
    contrib: bool | None
    text_only: bool | None
    cache_dtype: str | None
    scales: StrPath | None
    capacity: int | str | None
    logits: str | None
    io: str | None
    features: Mapping[str, bool] | None
    weights: StrPath | None
    adapter: StrPath | None
    switchable_adapters: Mapping[str, StrPath] | None
    without: Sequence[str] | None
    needs: Sequence[str] | None


def check_names(options: Options) -> None:
    """Refuse a misspelt keyword argument, as a function with a spelt-out signature would."""
    for name in options:
        if name not in Options.__optional_keys__:
            raise TypeError(f"unexpected keyword argument {name!r}")


def spelling(text: str) -> str:
    """The usual spelling of a word: `FP16` is `f16`."""
    word = text.strip().lower().replace("-", "_")
    return _OTHER_SPELLINGS.get(word, word)


def choose(what: str, text: str, choices: Sequence[_Choice], span: Span | None = None) -> _Choice:
    """The choice that `text` spells, in any letter case."""
    word = spelling(text)
    for choice in choices:
        if choice == word:
            return choice
    raise error(f"unknown {what} `{text}`", span, advice(word, choices))


def advice(word: str, choices: Sequence[str]) -> str:
    """A few choices are all listed, since the nearest may mislead: `gpu` does not mean `cpu`."""
    nearest = did_you_mean(word, choices) if len(choices) > 3 else None
    return nearest or f"write one of {', '.join(choices)}"


def token_count(what: str, value: int | str) -> int:
    """A positive count, written as `8192` or `8k`."""
    match = re.fullmatch(r"([0-9]{1,100})(k?)", str(value).strip().lower().replace("_", ""))
    if not match or int(match[1]) == 0:
        raise error(f"{what} `{value}` is not a positive count", hint="write it like 8192 or 8k")
    return int(match[1]) * (1024 if match[2] else 1)
