"""A `config.json` behind typed getters that remember which keys were read.

No getter returns text from the file, so a config cannot write code into a spec.
"""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, NoReturn

from attnc import limits
from attnc.diagnostics import AttncError, Diagnostic, error, warning
from attnc.frontend.kinds import LARGEST_F32

UNSET: Any = object()
_TEXT = "text_config"
_LONGEST_QUOTE = 60
_INFINITY = {"__float__": "Infinity"}  # as transformers 5 writes it


def quote(value: object) -> str:
    """JSON data on one short line."""
    text = json.dumps(value)
    return text if len(text) <= _LONGEST_QUOTE else f"{text[: _LONGEST_QUOTE - 3]}..."


def plain(name: str) -> str:
    """A key's name for a message, on one line."""
    return name if name.isprintable() else json.dumps(name)[1:-1]


@dataclass(frozen=True)
class Reading:
    """What has been done with a config so far. Keys are paths from the top level."""

    data: Mapping[str, Any]
    weights: str
    revision: str | None
    ignore: frozenset[str]
    adapter: Mapping[str, str | None] = field(default_factory=dict)  # its fields of `model`
    read: set[tuple[str, ...]] = field(default_factory=set)
    opened: set[tuple[str, ...]] = field(default_factory=set)
    warnings: list[Diagnostic] = field(default_factory=list)

    @property
    def origin(self) -> dict[str, str | None]:
        return {"weights": self.weights, "revision": self.revision, **self.adapter}

    def unread(
        self, data: Mapping[str, Any], at: tuple[str, ...] = ()
    ) -> Iterator[tuple[str, Any]]:
        """The dotted name and the value of each key that is ignored or was never read."""
        for key, value in data.items():
            path = (*at, key)
            name = ".".join(path)
            if name not in self.ignore and path in self.opened and isinstance(value, dict):
                yield from self.unread(value, path)
            elif name in self.ignore or path not in self.read:
                yield name, value

    def skip_repeats(self) -> None:
        """Training tools copy keys of `text_config` to the top level, where nothing reads them."""
        text = self.data.get(_TEXT) if (_TEXT,) in self.opened else None
        for key, value in (text or {}).items():
            if self.data.get(key, UNSET) == value:
                self.read.add((key,))

    def unread_sections(self) -> Iterator[Config]:
        """What is left of the top level, and of each `..._config` section that was opened."""
        nested = [(key,) for key in self.data if key.endswith("_config") and (key,) in self.opened]
        for at in [(), *nested]:
            data = (self.data[at[0]] if at else self.data) or {}
            if isinstance(data, dict):
                yield Config({k: v for k, v in data.items() if (*at, k) not in self.read}, self, at)


class Config:
    """One JSON object. A getter with no `default` requires its key.

    A null is an error, unless the getter is given `null`, its meaning, or a default of `none`.
    """

    def __init__(self, data: Mapping[str, Any], reading: Reading, at: tuple[str, ...] = ()) -> None:
        self._at = at
        self._reading = reading
        self._data = {k: v for k, v in data.items() if self._name(k) not in reading.ignore}

    def __bool__(self) -> bool:
        return bool(self._data)

    def __repr__(self) -> str:
        return "config"

    def top(self) -> Config:
        """The file's top level."""
        return Config(self._reading.data, self._reading)

    def with_defaults(self, defaults: Mapping[str, Any]) -> Config:
        """The same, as if the file had these keys where it has none of its own."""
        filled = Config({}, self._reading, self._at)
        filled._data = {**defaults, **self._data}
        return filled

    def without_nulls(self) -> Config:
        """The same, for keys where a null means what absence does."""
        for key in self._data:
            if not self.has(key):
                self._take(key)
        return Config({k: v for k, v in self._data.items() if self.has(k)}, self._reading, self._at)

    def stop_tokens(self) -> list[int]:
        """Those of the top level, and of the section for the text decoder if that was read."""
        found = self.tokens("eos_token_id")
        if (_TEXT,) in self._reading.opened:
            found += self.section(_TEXT).tokens("eos_token_id")
        return found

    def placeholders(self) -> list[int]:
        """The tokens that stand for images, video and audio."""
        kinds = itertools.product(("image", "video", "audio"), ("id", "index"))
        return [token for kind, word in kinds for token in self.tokens(f"{kind}_token_{word}")]

    def lacking(self, key: str) -> AttncError:
        return error(f"{self._stated(key)}: the model needs a value for it")

    def has(self, key: str) -> bool:
        """Whether the key is there and not null. This does not count as reading it."""
        return self._data.get(key) is not None

    def count(
        self,
        key: str,
        default: Any = UNSET,
        null: Any = UNSET,
        least: int = 1,
        most: int = limits.COUNT,
    ) -> Any:
        """A whole number."""
        if not self.has(key):
            return self._missing(key, default, null)
        value = self._take(key)
        if not (_is_number(value) and value == int(value) and least <= value <= most):
            raise self._wrong(key, f"a whole number from {least} to {most:,}")
        return int(value)

    def number(
        self, key: str, default: Any = UNSET, null: Any = UNSET, least: float | None = None
    ) -> Any:
        """A positive number, or any from `least`."""
        if not self.has(key):
            return self._missing(key, default, null)
        value = self._take(key)
        if not (_is_number(value) and (value > 0 if least is None else value >= least)):
            raise self._wrong(key, "a positive number" if least is None else f"{least} or more")
        return value

    def numbers(self, key: str, default: Any = UNSET) -> Any:
        """A list of positive numbers."""
        if not self.has(key):
            return self._missing(key, default, UNSET)
        values = self._take(key)
        if not (isinstance(values, list) and all(_is_number(v) and v > 0 for v in values)):
            raise self._wrong(key, "a list of positive numbers")
        return values

    def counts(self, key: str, default: Any = UNSET) -> Any:
        """A list of whole numbers from 0."""
        if not self.has(key):
            return self._missing(key, default, UNSET)
        values = self._take(key)
        if not (isinstance(values, list) and all(map(_is_index, values))):
            raise self._wrong(key, "a list of whole numbers")
        return [int(v) for v in values]

    def bounds(self, key: str) -> list[float | None]:
        """A lower and an upper limit. One that is absent, or that no f32 exceeds, is None."""
        values = self._take(key) or [None, None]
        if isinstance(values, list) and len(values) == 2:
            low, high = values[0], None if _is_unbounded(values[1]) else values[1]
            ordered = [n for n in (0, low, high) if n is not None]
            if all(map(_is_f32, ordered)) and ordered == sorted(ordered):
                return [None if n is None else float(n) for n in (low, high)]
        raise self._wrong(key, f"two numbers from 0 to {LARGEST_F32:g}, the lower one first")

    def tokens(self, key: str) -> list[int]:
        """One token id, a list of them, or nothing, as a list."""
        value = self._take(key)
        values = value if isinstance(value, list) else [] if value is None else [value]
        if not all(map(_is_index, values)):
            raise self._wrong(key, "a token id or a list of them")
        return [int(v) for v in values]

    def flag(self, key: str, default: Any = False) -> Any:
        """True or false. A null is false."""
        if not self.has(key):
            return self._missing(key, default, False)
        value = self._take(key)
        if value not in (True, False):
            raise self._wrong(key, "true or false")
        return bool(value)

    def choice(
        self, key: str, meanings: Mapping[str, Any], default: Any = UNSET, null: Any = UNSET
    ) -> Any:
        """What `meanings` gives for the key's word."""
        if not self.has(key):
            return self._missing(key, default, null)
        return self._meaning(key, self._take(key), meanings)

    def choices(
        self, key: str, meanings: Mapping[str, Any], length: int | None = None
    ) -> list[Any] | None:
        """The same for a list of words, or a text if each word is a letter. None if absent."""
        words = self._take(key)
        if words is None:
            return None
        letters = isinstance(words, str) and all(len(word) == 1 for word in meanings)
        if not (letters or isinstance(words, list)):
            raise self._wrong(key, f"a list of {length} names" if length else "a list of names")
        if length not in (None, len(words)):
            raise error(f"`{self._name(key)}` must list {length} names, not {len(words)}")
        return [self._meaning(key, word, meanings) for word in words]

    def section(self, key: str) -> Config:
        """A nested object, which is empty and false if it is absent. Its keys must be read too."""
        value = self._take(key)
        if value is not None and not isinstance(value, dict):
            raise self._wrong(key, "an object, `{...}`")
        self._reading.opened.add((*self._at, key))
        return Config(value or {}, self._reading, (*self._at, key))

    def numbered(self, index: int) -> Config:
        """The section whose key is that number, with or without leading zeros."""
        spellings = (key for key in self._data if key.lstrip("0") == str(index).lstrip("0"))
        return self.section(next(spellings, str(index)))

    def skip(self, *patterns: str) -> None:
        """Declare that the keys matching these glob patterns do not affect the logits."""
        for key in self._data:
            if any(fnmatchcase(key, pattern) for pattern in patterns):
                self._take(key)

    def expect(self, key: str, value: Any, why: str) -> None:
        """Refuse the key, for that reason, unless it is absent, null or has that value."""
        if self._take(key) not in (None, value):
            self.refuse(key, why)

    def refuse(self, key: str, why: str) -> NoReturn:
        raise error(f"{self._stated(key)}: {why}")

    def warn(self, key: str, why: str) -> None:
        self._take(key)
        self._reading.warnings.append(warning(f"{self._stated(key)}: {why}"))

    def _name(self, key: str) -> str:
        return ".".join((*self._at, key))

    def _stated(self, key: str) -> str:
        state = quote(self._data[key]) if key in self._data else "missing"
        return f"`{plain(self._name(key))}` is {state}"

    def _take(self, key: str) -> Any:
        self._reading.read.add((*self._at, key))
        return self._data.get(key)

    def _missing(self, key: str, default: Any, null: Any) -> Any:
        self._take(key)
        if key in self._data and null is not UNSET:
            return null
        if default is UNSET or (key in self._data and default is not None):
            raise self.lacking(key)
        return default

    def _wrong(self, key: str, wanted: str) -> AttncError:
        return error(f"{self._stated(key)}, but must be {wanted}")

    def _meaning(self, key: str, word: Any, meanings: Mapping[str, Any]) -> Any:
        if isinstance(word, str) and word in meanings:
            return meanings[word]
        raise error(
            f"`{self._name(key)}` names {quote(word)}, which this family does not implement",
            notes=[f"it implements {', '.join(meanings)}"],
        )


def _is_unbounded(value: Any) -> bool:
    return value == _INFINITY or (type(value) in (int, float) and value >= LARGEST_F32)


def _is_f32(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < LARGEST_F32


def _is_index(value: Any) -> bool:
    return _is_number(value) and value == int(value) and 0 <= value < limits.COUNT


def _is_number(value: Any) -> bool:
    if isinstance(value, float):
        return math.isfinite(value)
    return type(value) is int and abs(value) < limits.WHOLE_NUMBER
