"""What makes a model folder fit to upload: the checkpoint's configs and licence, and the spec."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from attnc import manifest
from attnc.checkpoints.licence import licence_files
from attnc.checkpoints.tokenizer import CONFIGS
from attnc.frontend.modules import File, read_files
from attnc.output.privacy import public_config, public_name
from attnc.syntax import tree
from attnc.textfiles import read_verbatim

SPEC_FOLDER = "spec"

# The fields of a spec that name a folder or a file.
_PLACES = ("weights", "adapter", "switchable_adapters", "scales")
_COMMENT = re.compile("#.*")


def checkpoint_files(checkpoint: Path) -> dict[str, bytes]:
    """Its configs, in plain UTF-8, and its licence."""
    present = (name for name in CONFIGS if (checkpoint / name).is_file())
    configs = {n: public_config(n, read_verbatim(checkpoint / n).encode()) for n in present}
    return configs | licence_files(checkpoint)


def spec_files(spec: Path) -> dict[str, bytes]:
    """The spec's own imports and, last, the spec, by their names in the model folder."""
    files = [file for file in read_files(spec, readers=True) if not file.in_stdlib]
    main = files[-1]
    blocks = (*main.module.blocks("model"), *main.module.blocks("target"))
    places = [field.value for b in blocks for field in b.fields if field.name.text in _PLACES]
    texts = set(_texts(main, places))
    given = {str(node.value) for node in texts if isinstance(node, tree.Literal)}
    private = {path: public_name(path, spec.parent) for path in sorted(given, key=len)[::-1]}
    copies = {}
    for file in files:
        name = Path(file.name).relative_to(spec.parent).as_posix()
        if file is main and not manifest.is_file_name(name):
            name = "the-model.kv"  # no import can have this name
        text = file.module.source.text
        own = (node for node in tree.walk(file.module) if node in texts)
        for node in sorted(own, key=lambda node: -node.span.start):
            assert isinstance(node, tree.Literal) and isinstance(node.value, str)
            if (short := private[node.value]) != node.value:
                quoted = json.dumps(short, ensure_ascii=False)
                text = text[: node.span.start] + quoted + text[node.span.end :]
        text = _COMMENT.sub(lambda comment: _shortened(comment[0], private), text)
        copies[f"{SPEC_FOLDER}/{name}"] = text.encode()
    return copies


def _shortened(comment: str, names: Mapping[str, str]) -> str:
    for path, short in names.items():
        comment = comment.replace(path.removeprefix("./"), short.removeprefix("./"))
    return comment


def manifest_file(described: manifest.Manifest) -> bytes:
    """Its keys in one order, whichever command wrote them."""
    keys = sorted(described, key=[*manifest.Manifest.__annotations__].index)
    return as_json({key: described.get(key) for key in keys})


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
