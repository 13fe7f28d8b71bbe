"""What makes a model folder fit to upload, and keeps this machine's paths out of it."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from attnc import manifest
from attnc.checkpoints.licence import licence_files
from attnc.checkpoints.tokenizer import CONFIGS
from attnc.frontend.modules import File, read_files
from attnc.syntax import tree
from attnc.textfiles import read_json

SPEC_FOLDER = "spec"

# The fields of a spec that name a folder or a file.
_PLACES = ("weights", "adapter", "switchable_adapters", "scales")
# transformers saves where it loaded a config or a tokenizer from, under keys like these.
_SAVED_PATH = re.compile(rb'("\w*(?:_or_path|_file)"\s*:\s*)("(?:[^"\\]|\\.)*")')


def public_name(location: str) -> str:
    """A hub id or a path below some folder as it is, and any other path by its last name."""
    path = PureWindowsPath(location)  # which reads both systems' paths
    outside = path.anchor or ".." in path.parts or location.startswith("~")
    return (path.name or ".") if outside else location


def without_paths(name: str, content: bytes) -> bytes:
    """A config's bytes, changed only where they tell where it was saved from."""

    def shortened(found: re.Match[bytes]) -> bytes:
        try:
            value = json.loads(found[2])
        except ValueError:  # what reads the file reports that
            return found[0]
        short = public_name(value)
        return found[0] if short == value else found[1] + json.dumps(short).encode()

    return _SAVED_PATH.sub(shortened, content) if name.endswith("config.json") else content


def public_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that were given, as JSON data in a fixed order."""

    def public(value: Any) -> Any:
        if isinstance(value, str | os.PathLike):
            return public_name(os.fspath(value))
        if isinstance(value, Mapping):
            return {key: public(value[key]) for key in sorted(value)}
        return value if isinstance(value, int) else [public(item) for item in value]

    return {name: public(value) for name, value in sorted(options.items()) if value is not None}


def checkpoint_files(checkpoint: Path) -> dict[str, bytes]:
    """Its configs, in plain UTF-8, and its licence."""
    configs = {}
    for name in CONFIGS:
        if (path := checkpoint / name).is_file():
            content = path.read_bytes()
            if not content.startswith((b"{\n", b"{\r", b'{"')):
                content = as_json(read_json(path))
            configs[name] = without_paths(name, content)
    return configs | licence_files(checkpoint)


def spec_files(spec: Path) -> dict[str, bytes]:
    """The spec's own imports and, last, the spec, by their names in the model folder."""
    files = [file for file in read_files(spec, readers=True) if not file.in_stdlib]
    main = files[-1]
    blocks = (*main.module.blocks("model"), *main.module.blocks("target"))
    places = [field.value for b in blocks for field in b.fields if field.name.text in _PLACES]
    texts = set(_texts(main, places))
    copies = {}
    for file in files:
        name = Path(file.name).relative_to(spec.parent).as_posix()
        if file is main and not manifest.is_file_name(name):
            name = "the-model.kv"  # no import can have this name
        text = file.module.source.text
        own = (node for node in tree.walk(file.module) if node in texts)
        for node in sorted(own, key=lambda node: -node.span.start):
            assert isinstance(node, tree.Literal) and isinstance(node.value, str)
            if (short := public_name(node.value)) != node.value:
                quoted = json.dumps(short, ensure_ascii=False)
                text = text[: node.span.start] + quoted + text[node.span.end :]
        copies[f"{SPEC_FOLDER}/{name}"] = text.encode()
    return copies


def as_json(data: object) -> bytes:
    return (json.dumps(data, indent=2) + "\n").encode()


def _texts(file: File, values: list[tree.Node]) -> Iterator[tree.Node]:
    """Every text that the values are made of, through the top-level names that they use."""
    pending, seen = [(file, value) for value in values], set()
    while pending:
        scope, value = pending.pop()
        for node in tree.walk(value):
            if isinstance(node, tree.Literal) and isinstance(node.value, str):
                yield node
            elif isinstance(node, tree.Name):
                for other in scope.resolve(node.text):
                    if (definition := other.definitions[node.text]) not in seen:
                        seen.add(definition)
                        pending.append((other, definition))
