"""From a `config.json` to the text of a spec, or to the model that it describes."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from attnc import limits
from attnc.diagnostics import (
    AttncError,
    Diagnostic,
    Source,
    did_you_mean,
    error,
    raise_together,
    warning,
)
from attnc.frontend.families import text
from attnc.frontend.families.config import Config, Reading, plain, quote
from attnc.frontend.families.reader import PREFIX, Reader, family_files, stdlib_families
from attnc.frontend.kinds import Given
from attnc.frontend.modules import File, read_files
from attnc.ir.model import Model
from attnc.textfiles import read_json

# A key that nothing reads is refused if its name suggests that it changes the logits.
_MATHEMATICAL = re.compile(
    r"rotary|alibi|theta|position|attn|attention|causal|bidirectional|window|sliding|mask"
    r"|sink|bias|norm|scal(e|ing|ar)|multipl|factor|softcap|logit|clip|clamp|activation|expert"
    r"|quant|embed|residual|parallel|hidden|intermediate|layer|head|mlp|ffn|glu|moe|lora"
    r"|rope(?![a-z])|(?<![a-z])(act|cap|dim|emb|eps|kv|qk|qkv|mup)(?![a-z])",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Draft:
    text: str
    warnings: tuple[Diagnostic, ...]


def draft(
    file: Path,
    weights: str,
    revision: str | None = None,
    *,
    family: Path | None = None,
    folder: Path = Path(),
    ignore: Iterable[str] = (),
    adapter: Mapping[str, str | None] | None = None,
    quant: str | None = None,
) -> Draft:
    """The spec for the config in `file`. Every key is read, known to be harmless, or reported.

    `folder` is where the spec will be, from which it imports a user's `family`.
    """
    data = read_json(file)
    reading = Reading(data, weights, revision, frozenset(ignore), adapter or {})
    config = Config(data, reading)
    with _while_reading(file):
        reader = Reader(family_files(family or _stdlib_family(data)))
        found = reader.describe(_function(data, reader.files[-1]), config)
        fields = {name: Given(value, found.model.span) for name, value in reading.origin.items()}
        source = reader.writer.spec(
            found.title, {**fields, **found.fields}, lambda imported: _module(imported, folder)
        )
        source += f"\n\n{text.target(quant)}"
        left = _left_over(reader, reading)
        if absent := min(reading.ignore - left.keys(), default=None):
            raise error(f"there is no key `{absent}` to ignore", hint=did_you_mean(absent, left))
        unknown = {name: value for name, value in left.items() if name not in reading.ignore}
        raise_together(_unimplemented(unknown))
    lines = "\n".join(text.wrap(line.rstrip()) for line in source.split("\n"))
    source = re.sub(r"\n{3,}", "\n\n", lines).strip() + "\n"
    if left:
        source += "\n# These keys of config.json were left out:\n"
        source += "".join(f"{_record(name, value)}\n" for name, value in left.items())
    return Draft(source, (*reading.warnings, *_unknown(list(unknown))))


def described(file: Path, spec: Source) -> tuple[Model, list[Diagnostic]] | None:
    """The model of a config, and its keys that may matter and that nothing read.

    The keys that the spec lists as left out are ignored. None if no family, in the stdlib or
    imported by the spec, reads the `model_type`.
    """
    data = read_json(file)
    family = stdlib_families().get(_model_type(data)) or _imported_family(data, spec)
    if not family:
        return None
    lines = set(map(str.rstrip, spec.text.split("\n")))
    ignore = frozenset(name for name, value in _keys(data) if _record(name, value) in lines)
    reading = Reading(data, "", None, ignore)
    reader = Reader(family_files(family))
    model = reader.describe(_function(data, reader.files[-1]), Config(data, reading)).model
    unknown = {n: value for n, value in _left_over(reader, reading).items() if n not in ignore}
    return model, [refusal.diagnostics[0] for refusal in _unimplemented(unknown)]


@contextmanager
def _while_reading(file: Path) -> Iterator[None]:
    """A user cannot mend the stdlib, so its lines are not shown."""
    try:
        yield
    except AttncError as refusal:
        raise AttncError(
            *(
                replace(
                    d,
                    span=None if d.span and d.span.source.name.startswith("std/") else d.span,
                    notes=(*d.notes, f"while reading {file}"),
                )
                for d in refusal.diagnostics
            )
        ) from None


def _model_type(data: Mapping[str, Any]) -> str:
    """As it is spelt in a function's name."""
    word = data.get("model_type")
    return word.replace("-", "_") if isinstance(word, str) else ""


def _stdlib_family(data: Mapping[str, Any]) -> Path:
    known = stdlib_families()
    if _model_type(data) not in known:
        hint = "write the family's file and pass it as `--family`; see docs/adding-a-model.md"
        raise _unknown_type(data, "the stdlib", sorted(known), hint)
    return known[_model_type(data)]


def _imported_family(data: Mapping[str, Any], spec: Source) -> Path | None:
    if not re.search(r"^\s*import\s+(?!std\b)", spec.text, re.MULTILINE):
        return None
    files = read_files(Path(spec.name), readers=True)[-1].resolve(PREFIX + _model_type(data))
    return Path(files[0].name) if files else None


def _function(data: Mapping[str, Any], family: File) -> str:
    name = PREFIX + _model_type(data)
    if name not in family.definitions:
        known = [n.removeprefix(PREFIX) for n in family.definitions if n.startswith(PREFIX)]
        hint = f"it needs a function named `{PREFIX}` and then the `model_type`"
        raise _unknown_type(data, family.name, known, hint)
    return name


def _unknown_type(data: Mapping[str, Any], who: str, known: Sequence[str], hint: str) -> AttncError:
    word = data.get("model_type")
    problem = "is missing" if word is None else f"is {quote(word)}, which {who} does not read"
    notes = [f"{who} reads {', '.join(known)}"] if known else []
    return error(f"`model_type` {problem}", hint=hint, notes=notes)


def _module(file: File, folder: Path) -> str:
    """The name by which a spec in that folder imports the file."""
    path = Path(file.name)
    if not file.in_stdlib:
        path, folder = path.parent.resolve() / path.name, folder.resolve()
        path = path.relative_to(folder) if path.is_relative_to(folder) else path
    parts = path.with_suffix("").parts
    if path.suffix != ".kv" or not all(part.isascii() and part.isidentifier() for part in parts):
        hint = "put it beside the spec, with a name of letters, digits and `_` that ends in .kv"
        raise error(f"the spec cannot import `{file.name}`", hint=hint)
    return ".".join(parts)


def _left_over(reader: Reader, reading: Reading) -> dict[str, Any]:
    """The keys that are ignored, or that neither the family nor `std.config` knows."""
    reading.skip_repeats()
    for section in reading.unread_sections():
        reader.common("_screen", section)
    return dict(reading.unread(reading.data))


def _keys(data: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in data.items():
        yield prefix + key, value
        if isinstance(value, dict):
            yield from _keys(value, f"{prefix}{key}.")


def _record(name: str, value: object) -> str:
    return f"#   {quote(name)}: {quote(value)}"


def _unimplemented(unknown: Mapping[str, Any]) -> list[AttncError]:
    risky = [n for n, value in unknown.items() if value is not None and _MATHEMATICAL.search(n)]
    return [
        error(
            f"`{plain(name)}` is {quote(unknown[name])}, "
            "and this family does not implement that key",
            hint="if it has no effect on the logits, "
            f"pass `--ignore-key {shlex.quote(plain(name))}`",
        )
        for name in risky[: limits.MISTAKES]
    ]


def _unknown(names: Sequence[str]) -> list[Diagnostic]:
    listed = ", ".join(f"`{plain(name)}`" for name in names[: limits.MISTAKES])
    hint = "the spec's last lines list them; `attnc verify` compares the model with transformers"
    return [warning(f"left out unknown keys of config.json: {listed}", hint=hint)] if names else []
