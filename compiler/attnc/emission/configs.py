"""The JSON files of a model folder: genai's configs and `attnc.json`, from the graph's own plan."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from attnc import manifest as schema
from attnc._version import __version__
from attnc.emission import names
from attnc.emission.report import as_data
from attnc.ir import masks
from attnc.ir.model import Media
from attnc.lowering.plan import GroupPlan, Plan

_IMAGE_PROCESSOR = "processor_config.json"
_AUDIO_PROCESSOR = "audio_processor_config.json"


def config_files(plan: Plan, tokens: schema.Tokens) -> dict[str, Any]:
    """genai's files by name. It refuses keys that it does not know, so they are kept few."""
    if plan.io == "explicit":
        return {}
    media = plan.model.media
    model: dict[str, Any] = {
        "type": media.genai_type if media else "decoder",
        "vocab_size": plan.model.vocab,
        "context_length": plan.capacity,
        "pad_token_id": tokens["pad"],
        "decoder": _decoder(plan),
    }
    if tokens["bos"] is not None:
        model["bos_token_id"] = tokens["bos"]
    if tokens["stop"]:
        model["eos_token_id"] = tokens["stop"]
    search = {"max_length": plan.capacity, "past_present_share_buffer": plan.fixed_buffers}
    files: dict[str, Any] = {"genai_config.json": {"model": model, "search": search}}
    if media:
        model |= _media(media)
        files[_IMAGE_PROCESSOR] = dict(media.image.processor)
        if media.audio:
            files[_AUDIO_PROCESSOR] = dict(media.audio.processor)
    return files


def manifest(
    plan: Plan, tokens: schema.Tokens, weights: schema.Weights | None, files: Sequence[str]
) -> schema.Manifest:
    ort, genai = plan.target.oldest_for(plan.relies_on)
    owners = [layer.index for layer in plan.model.layers if layer.lender is None]
    pairs = [(index, part) for index in owners for part in names.PARTS if plan.fixed_buffers]
    return {
        "format": schema.FORMAT,
        "attnc": __version__,
        "requires": {"onnxruntime": ort, "genai": genai if plan.io == "genai" else None},
        "contract": _contract(plan),
        "aliases": {names.present(*pair): names.past(*pair) for pair in pairs},
        "tokens": tokens,
        "weights": weights,
        "limits": list(plan.limits),
        "files": list(files),
        "plan": as_data(plan),
    }


def _decoder(plan: Plan) -> dict[str, Any]:
    first = plan.model.layers[0].group
    decoder: dict[str, Any] = {
        "filename": names.DECODER,
        "num_hidden_layers": len(plan.model.layers),
        "num_attention_heads": first.heads,
        "num_key_value_heads": first.kv_heads,
        "head_size": first.head_dim,
    }
    if plan.model.media:
        decoder["hidden_size"] = plan.model.media.image.program.result.width
    if plan.target.provider == "cuda":
        capture = {"enable_cuda_graph": "1"} if "graph_capture" in plan.spec.cache.needs else {}
        decoder["session_options"] = {"provider_options": [{"cuda": capture}]}
    if plan.uses("no_memory_pattern"):
        decoder["session_options"] = {"enable_mem_pattern": False}
    if rings := [planned for planned in plan.groups if planned.uses("ring")]:
        decoder["sliding_window"] = {
            # genai allocates the sum of these two, and reads a slack of 0 as its own default.
            "window_size": rings[0].slots - 1,
            "cache_slack": 1,
            "layers": sorted(layer.index for planned in rings for layer in planned.owners),
            "slide_key_value_cache": False,
            "slide_inputs": False,
        }
    return decoder


def _media(media: Media) -> dict[str, Any]:
    speech = {"filename": names.AUDIO, "config_filename": _AUDIO_PROCESSOR}
    return {
        "embedding": {"filename": names.EMBEDDING},
        "vision": {"filename": names.VISION, "config_filename": _IMAGE_PROCESSOR},
        "speech": speech if media.audio else dict.fromkeys(speech, ""),
    }


def _contract(plan: Plan) -> schema.Contract:
    model = plan.model
    blocks = masks.blocks_of(*(e for group in model.groups for e in (group.mask, group.bias)))
    caches = [_cache(planned, layer.index) for planned in plan.groups for layer in planned.owners]
    return {
        "provider": plan.target.provider,
        "dtype": plan.target.dtype,
        "quant": plan.target.quant,
        "io": plan.io,
        "logits": plan.logits,
        "capacity": plan.capacity,
        "vocab": model.vocab,
        "fixed_buffers": plan.fixed_buffers,
        "caches": sorted(caches, key=lambda cache: cache["layer"]),
        "windows": sorted({p.facts.reach for p in plan.groups if p.facts.reach < plan.capacity}),
        "block_tokens": [list(b.tokens) for b in blocks if isinstance(b, masks.Runs)],
        "prefix": max((b.length for b in blocks if isinstance(b, masks.Prefix)), default=0),
        "media": _media_entry(model.media) if model.media else None,
        "scores": [names.scores(layer.index) for layer in model.layers if layer.group.scores],
    }


def _cache(planned: GroupPlan, layer: int) -> schema.CacheEntry:
    ring = planned.uses("ring")
    return {
        "layer": layer,
        "kv_heads": planned.group.kv_heads,
        "head_dim": planned.group.head_dim,
        "slots": planned.slots,
        "ring": ring,
        # GroupQueryAttention shifts its rows to evict, after which no rewind at all is safe.
        "reach": planned.slots + 1 if ring and planned.form == "gqa" else planned.facts.reach,
    }


def _media_entry(media: Media) -> schema.MediaEntry:
    return {
        "hidden": media.image.program.result.width,
        "image_token": media.image.token,
        "patch_width": media.image.input_width,
        "audio_token": media.audio.token if media.audio else None,
        "samples_per_token": media.audio.input_width if media.audio else None,
    }
