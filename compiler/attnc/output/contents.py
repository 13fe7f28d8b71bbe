"""Every file of a model folder, from a plan and what was read of its checkpoint."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from attnc import manifest
from attnc.checkpoints.fingerprint import remember_digest
from attnc.checkpoints.licence import CARD
from attnc.checkpoints.tokenizer import Tokenizer
from attnc.emission import configs, graphs, names
from attnc.lowering.plan import Plan
from attnc.output import losses, privacy, publishing, transformers_js
from attnc.output.card import model_card
from attnc.output.folder import Data, Folder
from attnc.output.publishing import as_json, manifest_file
from attnc.output.samples import has_template
from attnc.output.verified import still_holds
from attnc.reports.summary import as_data


@dataclass(frozen=True)
class Sources:
    """What a folder is made from. `options` are those that the user gave.

    Without `options` the folder is only for attnc's own use, and gets no spec, card or licence.
    """

    plan: Plan
    layout: manifest.Layout
    tokenizer: Tokenizer
    checkpoint: Path | None = None
    weights: manifest.Weights | None = None
    data: Data | None = None
    options: Mapping[str, Any] | None = None
    adapter_files: Mapping[str, bytes] = field(default_factory=dict)
    adapter_keys: manifest.AdapterKeys = field(default_factory=manifest.AdapterKeys)


def write(folder: Folder, sources: Sources) -> tuple[tuple[str, ...], list[str], list[str]]:
    """Returns the files that were written, those of the user's that stand in for attnc's, and the
    copies of those that the user had edited."""
    plan, tokenizer, data = sources.plan, sources.tokenizer, sources.data
    built = _graphs(plan, sources.layout)
    copies = publishing.checkpoint_files(sources.checkpoint) if data and sources.checkpoint else {}
    settings = _configs(folder, sources, copies)
    files = {**built, **settings, **sources.adapter_files}
    needed = [*files, manifest.FILE, *([data.name] if data else [])]
    folder.require_free(sorted(needed))

    described = configs.manifest(
        plan, tokenizer.tokens, tokenizer.tags, sources.weights, needed, as_data(plan)
    )
    described["limits"] += (*plan.storage.limits, *tokenizer.limits)
    described["graphs"] = _digests(built)
    described["configs"] = _digests(settings)
    described.update(sources.adapter_keys)  # type: ignore[typeddict-item]
    if sources.layout != manifest.USUAL_LAYOUT:
        described["layout"] = sources.layout
    kept: list[str] = []
    if data:
        described["data_sha256"] = folder.provide(data)
        if folder.previous and still_holds(folder.previous, described):
            described["verified"] = folder.previous["verified"]
        extras = {name: content for name, content in copies.items() if name not in files}
        published, kept = _published(folder, sources, described, extras)
        files |= published
        described["published"] = _digests(published)
    described["files"] = sorted({*needed, *files})
    saved = [*losses.save_edits(folder, files)]
    written = folder.update({**files, manifest.FILE: manifest_file(described)}, data)
    if data and sources.options is not None:
        remember_digest(folder.path / data.name, described["data_sha256"])
    return written, kept, saved


def _graphs(plan: Plan, layout: manifest.Layout) -> dict[str, bytes]:
    from attnc.emission.onnx_model import to_bytes  # slow to import, and refusals do not need it

    batch = transformers_js.BATCH if layout["name"] == transformers_js.NAME else "batch"
    data_file = Path(layout["data"]).name
    return {
        layout["graph"] if name == names.DECODER else name: to_bytes(
            graph, plan.target, plan.storage.offsets, data_file, batch
        )
        for name, graph in graphs.build(plan).items()
    }


def _configs(folder: Folder, sources: Sources, copies: Mapping[str, bytes]) -> dict[str, bytes]:
    """The configs and tokenizer files that the model cannot run without."""
    plan, tokenizer = sources.plan, sources.tokenizer
    genai = configs.config_files(plan, tokenizer.tokens, tokenizer.search, tokenizer.tags)
    if config := genai.get("genai_config.json"):
        config["model"]["decoder"]["filename"] = sources.layout["graph"]
    lent = {name for name, content in tokenizer.files.items() if folder.lends(name, content)}
    copied = {name: privacy.public_config(name, c) for name, c in tokenizer.files.items()}
    files = {name: content for name, content in copied.items() if name not in lent}
    if sources.layout["name"] == transformers_js.NAME:
        files |= transformers_js.files(plan, {**copies, **copied}, tokenizer)
    return files | {name: as_json(content) for name, content in genai.items()}


def _published(
    folder: Folder, sources: Sources, described: manifest.Manifest, extras: dict[str, bytes]
) -> tuple[dict[str, bytes], list[str]]:
    """The files that the model runs without, so that a file of the user's may keep their place."""
    if sources.options is None or sources.checkpoint is None:
        return {}, []
    spec = publishing.spec_files(sources.plan.spec.path)
    call = privacy.public_options(sources.options)
    if sources.plan.storage.calibrated or any(planned.int8 for planned in sources.plan.groups):
        call["scales"] = f"{publishing.SPEC_FOLDER}/cache-scales.json"
        extras[call["scales"]] = sources.plan.scales_file.read_bytes()
    if sources.layout["name"] == transformers_js.NAME:
        call["layout"] = transformers_js.NAME
    if all(folder.is_free(name) or folder.lends(name, content) for name, content in spec.items()):
        options = {name: value for name, value in call.items() if name in manifest.SPEC_OPTIONS}
        if "layout" in call:  # which may have lowered the pin
            options["ort"] = str(sources.plan.target.ort)
        described["spec"] = {"file": [*spec][-1], "options": options}
    extras[CARD] = model_card(
        sources.plan,
        described,
        sources.checkpoint,
        [*extras],
        call,
        has_template(sources.tokenizer.files),
    )
    wanted = extras | spec
    kept = [n for n, c in wanted.items() if not folder.is_free(n) and not folder.lends(n, c)]
    offered = wanted if "spec" in described else extras
    return {name: content for name, content in offered.items() if folder.is_free(name)}, kept


def _digests(files: Mapping[str, bytes]) -> dict[str, str]:
    return {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
