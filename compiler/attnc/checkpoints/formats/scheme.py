"""What a `config.json` says of its checkpoint's quantisation. The tensors show the rest."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from attnc.diagnostics import AttncError, error
from attnc.textfiles import read_json

_READABLE = "GPTQ, AWQ, compressed-tensors, FP8, NVFP4 and MXFP4"
ORIGINAL = "compile the original, unquantised checkpoint; `--quant` quantises it"
# Each key, and the method that it means if its section names none.
_KEYS = {"quantization": "MLX", "quantization_config": "", "compression_config": ""}


@dataclass(frozen=True)
class Scheme:
    """A section of the config. `keys` are the dotted names of all that describe quantisation."""

    method: str
    settings: Mapping[str, Any]
    keys: tuple[str, ...] = ()

    def get(self, key: str, default: Any = None) -> Any:
        value = self.settings.get(key)
        return default if value is None else value

    def word(self, key: str, default: str = "") -> str:
        """In lower case. Some libraries saved an enum's full name."""
        return str(self.get(key, default)).lower().rpartition(".")[2]

    def whole(self, key: str, default: int | None = None) -> int:
        if type(value := self.get(key, default)) is not int:
            raise self.malformed(key, "a whole number")
        return value

    def block(self, key: str) -> tuple[int, int] | None:
        match self.get(key):
            case None:
                return None
            case [int(rows), int(columns)] if rows > 0 and columns > 0:
                return rows, columns
        raise self.malformed(key, "two positive counts")

    def section(self, key: str) -> Scheme:
        if not isinstance(value := self.get(key) or {}, dict):
            raise self.malformed(key, "an object")
        return replace(self, settings=value)

    def sections(self, key: str) -> Iterator[Scheme]:
        """The objects in an object."""
        return map(self.section(key).section, self.section(key).settings)

    def malformed(self, key: str, wanted: str) -> AttncError:
        return error(f"`{key}` in `{self.keys[0]}` is {self.get(key)!r:.60}, not {wanted}")

    def unsupported(self, what: str) -> AttncError:
        message = f"attnc cannot read a checkpoint quantised with {what}"
        return error(message, hint=ORIGINAL, notes=[f"attnc reads {_READABLE}"])


def scheme_of(config: Path) -> Scheme | None:
    if not config.is_file():
        return None
    data = read_json(config)
    text = data.get("text_config")
    found = {
        prefix + key: (section[key], usual)
        for prefix, section in (("", data), ("text_config.", text))
        for key, usual in _KEYS.items()
        if isinstance(section, dict) and section.get(key)
    }
    if not found:
        return None
    (name, (settings, usual)), *_ = found.items()
    scheme = Scheme("", {name: settings}, tuple(found)).section(name)
    if scheme.get("load_in_4bit") or scheme.get("load_in_8bit"):
        usual = "bitsandbytes"
    elif scheme.get("quant_algo"):
        usual = "modelopt"
    return replace(scheme, method=scheme.word("quant_method") or usual)
