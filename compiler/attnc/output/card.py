"""The model card: what the folder holds, how it was built, and how to run it."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from attnc import manifest
from attnc.checkpoints.licence import declared_licence, is_licence
from attnc.lowering.plan import Plan
from attnc.reports import summary

_GENAI = """\
import onnxruntime_genai as og

model = og.Model(".")
tokenizer = og.Tokenizer(model)
generator = og.Generator(model, og.GeneratorParams(model))
generator.append_tokens(tokenizer.encode("Once upon a time"))
for _ in range(20):
    if not generator.is_done():
        generator.generate_next_token()
print(tokenizer.decode(generator.get_sequence(0)))
"""
_DRIVER = """\
import attnc

driver = attnc.Driver(".")
logits = driver.step([[1, 2, 3]])
print(logits[0].argmax())
"""
_JAVASCRIPT = """\
import { pipeline } from "@huggingface/transformers";

const generate = await pipeline("text-generation", "OWNER/NAME");
const [reply] = await generate("Once upon a time", { max_new_tokens: 20 });
console.log(reply.generated_text);
"""


def model_card(
    plan: Plan,
    described: manifest.Manifest,
    checkpoint: Path,
    copied: Iterable[str],
    options: Mapping[str, Any],
) -> bytes:
    """`copied` names files from the checkpoint. `options` are those of the call that compiled."""
    import yaml

    weights = described["weights"]
    assert weights
    licence = declared_licence(checkpoint)
    matter: dict[str, Any] = {**licence, "pipeline_tag": "text-generation"}
    if weights["revision"]:
        matter["base_model"] = weights["location"]
    if "layout" in described:
        matter["library_name"] = described["layout"]["name"]
    matter["tags"] = ["onnx", "attnc"]
    paragraphs = [
        f"---\n{yaml.safe_dump(matter, sort_keys=False)}---",
        f"# {_plain(weights['location'])} for ONNX Runtime",
        *_running(described),
        *_building(plan, described, options),
        "## Limits",
        "\n".join(f"- {_plain(limit)}" for limit in described["limits"]),
        "## Licence",
        _licence(copied, bool(licence)),
    ]
    return ("\n\n".join(paragraphs) + "\n").encode(errors="replace")


def _running(described: manifest.Manifest) -> Iterator[str]:
    ort, genai = described["requires"]["onnxruntime"], described["requires"]["genai"]
    yield "## Running it"
    if "layout" in described:
        yield "With transformers.js, in Node or in a browser, under the name that you upload it as:"
        yield f"```js\n{_JAVASCRIPT}```"
    if genai and "tokenizer.json" in described["files"]:
        yield f"In this folder, with onnxruntime {ort} and onnxruntime-genai {genai} or later:"
        yield f"```python\n{_GENAI}```"
    else:
        yield f"On token ids, in this folder, with attnc and onnxruntime {ort} or later:"
        yield f"```python\n{_DRIVER}```"


def _building(
    plan: Plan, described: manifest.Manifest, options: Mapping[str, Any]
) -> Iterator[str]:
    weights = described["weights"]
    assert weights
    commit = f" at commit {weights['revision']}" if weights["revision"] else ", a local checkpoint"
    yield "## How it was built"
    yield f"attnc {described['attnc']} compiled it from {_plain(weights['location'])}{commit}."
    if merged := described.get("adapter"):
        yield f"The LoRA adapter {_plain(merged['location'])} is merged into its weights."
    for name, entry in described.get("switchable_adapters", {}).items():
        file = f"`{manifest.adapter_file(name)}`"
        yield f"{file} is the LoRA adapter {_plain(entry['location'])}, for `set_active_adapter`."
    yield _code(summary.summary(plan))
    if source := described.get("spec"):
        local = {} if weights["revision"] else {"weights": weights["location"]}
        named = (f"{name}={value!r}" for name, value in sorted({**options, **local}.items()))
        arguments = [repr(source["file"]), *named]
        yield f"This call builds it again{', given that checkpoint' if local else ''}:"
        yield _code(f"attnc.compile({', '.join(arguments)})")
    given = "" if weights["revision"] else " --weights CHECKPOINT"
    if merged and not merged["revision"]:
        given += " --adapter ADAPTER"
    yield f"`attnc verify .{given}` compares its logits with those of the checkpoint."


def _licence(copied: Iterable[str], declared: bool) -> str:
    if names := [name for name in copied if is_licence(name)]:
        return f"The checkpoint's licence applies: see {', '.join(f'`{n}`' for n in names)}."
    if declared:
        return "The checkpoint's licence applies, as this card's metadata names it."
    return "The checkpoint's licence applies. Its files did not name one."


def _plain(text: str) -> str:
    """Text that Markdown shows as it is, on one line. A plain word in backticks stays code."""
    marks = r"(`[\w .=-]+`)|[\\`*_\[\]<>#|~&!]"
    return re.sub(marks, lambda found: found[1] or f"\\{found[0]}", " ".join(text.split()))


def _code(text: str) -> str:
    """Indented, since no content can end that as it could a fence."""
    return textwrap.indent(text, "    ")
