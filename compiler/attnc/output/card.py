"""The model card: what the folder holds, how it was built, and how to run it."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from attnc import manifest
from attnc.backends.registry import BACKENDS
from attnc.checkpoints.licence import declared_licence, is_licence
from attnc.lowering.plan import Plan
from attnc.output.samples import running
from attnc.reports import summary

_ACCURACY = "## Accuracy"


def model_card(
    plan: Plan,
    described: manifest.Manifest,
    checkpoint: Path,
    copied: Iterable[str],
    options: Mapping[str, Any],
    is_chat: bool,
) -> bytes:
    """`copied` names files from the checkpoint. `options` are those of the call that compiled."""
    import yaml

    weights = described["weights"]
    assert weights
    licence = declared_licence(checkpoint)
    matter: dict[str, Any] = {**licence, "pipeline_tag": "text-generation"}
    if weights["revision"]:
        matter["base_model"] = weights["location"]
        if plan.target.quant != "none":
            matter["base_model_relation"] = "quantized"
    if "layout" in described:
        matter["library_name"] = described["layout"]["name"]
    matter["tags"] = ["onnx", "attnc"]
    paragraphs = [
        f"---\n{yaml.safe_dump(matter, sort_keys=False)}---",
        f"# {_title(plan, weights['location'])}",
        "## Running it",
        *running(described, is_chat),
        _ACCURACY,
        *_accuracy(described),
        *_building(plan, described, options),
        "## Limits",
        "\n".join(f"- {_plain(limit)}" for limit in described["limits"]),
        "## Licence",
        _licence(copied, bool(licence)),
    ]
    return ("\n\n".join(paragraphs) + "\n").encode(errors="replace")


def with_accuracy(card: bytes, described: manifest.Manifest) -> bytes:
    """A card that `model_card` wrote, with that section written again."""
    before, heading, rest = card.partition(f"\n{_ACCURACY}\n\n".encode())
    section = "\n\n".join(_accuracy(described)).encode()
    return before + heading + section + rest[rest.index(b"\n\n## ") :]


def _title(plan: Plan, location: str) -> str:
    """A trainer's name for a folder, such as `checkpoint-500`, says less than the spec's does."""
    name = location.rpartition("/")[2]
    if re.fullmatch(r"\.|(checkpoint|final|merged|model|outputs?)[-_]?\d*|[0-9a-f]{40}", name):
        name = plan.spec.path.stem
    kind = plan.target.dtype if plan.target.quant == "none" else plan.target.quant
    return f"{_plain(name)} for ONNX Runtime ({_plain(kind)}, {plan.backend.label})"


def _accuracy(described: manifest.Manifest) -> Iterator[str]:
    weights, merged = described["weights"], described.get("adapter")
    given = "" if weights and weights["revision"] else " --weights CHECKPOINT"
    if merged and not merged["revision"]:
        given += " --adapter ADAPTER"
    command = f"`attnc verify .{given}`"
    if not (found := described.get("verified")):
        yield f"Not measured yet. {command} compares its logits with those of the checkpoint."
        return
    reference = "transformers" if found["reference"] == "transformers" else "NumPy"
    exact = f" No logit was off by more than {found['error']:.1e}." if "error" in found else ""
    yield (
        f"{command} compared it with the checkpoint in {reference}, on ONNX Runtime "
        f"{_plain(found['onnxruntime'])}'s {BACKENDS[found['provider']].label} provider.{exact}"
    )
    if text := found.get("text"):
        source = "attnc's built-in English prose" if text["built_in"] else "the publisher's text"
        yield f"On {text['positions']:,} tokens of {source}:"
        yield (
            "| KL divergence | Top-1 agreement | Perplexity | The checkpoint's perplexity |\n"
            "|---|---|---|---|\n"
            f"| {abs(text['divergence']):.4f} | {text['agreement']:.1%} "
            f"| {text['perplexity']:.2f} | {text['reference_perplexity']:.2f} |"
        )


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
