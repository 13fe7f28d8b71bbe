"""The JSON files of a model folder: genai's configs and `attnc.json`, from the graph's own plan."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from attnc import manifest as schema
from attnc._version import __version__
from attnc.emission import names
from attnc.emission.contract import contract_of
from attnc.ir.model import Media
from attnc.ir.patches import PatchGrid
from attnc.lowering.embedding import HOST_EMBEDDING
from attnc.lowering.plan import Plan

_TAGS = "genai_tag_tokens"
_IMAGE_PROCESSOR = "processor_config.json"
_AUDIO_PROCESSOR = "audio_processor_config.json"


def config_files(
    plan: Plan, tokens: schema.Tokens, sampling: Mapping[str, float], tags: Mapping[str, int]
) -> dict[str, Any]:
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
    if _takes(plan, tags):
        model |= tags
    search = {
        "max_length": plan.capacity,
        "past_present_share_buffer": plan.fixed_buffers,
        **sampling,
    }
    files: dict[str, Any] = {"genai_config.json": {"model": model, "search": search}}
    if media:
        model |= _media(media)
        if plan.uses(HOST_EMBEDDING.name):
            # Options of its own name no provider, which means the CPU.
            model["embedding"]["session_options"] = {"intra_op_num_threads": 1}
        if media.image.processor:
            files[_IMAGE_PROCESSOR] = dict(media.image.processor)
        if media.audio:
            files[_AUDIO_PROCESSOR] = dict(media.audio.processor)
    return files


def manifest(
    plan: Plan,
    tokens: schema.Tokens,
    tags: Mapping[str, int],
    weights: schema.Weights | None,
    files: Sequence[str],
    decisions: dict[str, Any],
) -> schema.Manifest:
    ort, genai = plan.target.oldest_for([*plan.relies_on, *[_TAGS] * _takes(plan, tags)])
    return {
        "format": schema.FORMAT,
        "attnc": __version__,
        "requires": {"onnxruntime": ort, "genai": genai if plan.io == "genai" else None},
        "contract": contract_of(plan),
        "tokens": tokens,
        "weights": weights,
        "limits": list(plan.limits),
        "files": list(files),
        "plan": decisions,
    }


def _takes(plan: Plan, tags: Mapping[str, int]) -> bool:
    """An older genai refuses a config with the ids around tool calls and reasoning."""
    return bool(tags) and plan.target.supports(_TAGS)


def _decoder(plan: Plan) -> dict[str, Any]:
    # genai reads each cache's shape from the graph, but wants these even if no layer attends.
    sizes = ((group.heads, group.kv_heads, group.head_dim) for group in plan.model.groups)
    heads, kv_heads, head_dim = next(sizes, (1, 1, 1))
    decoder: dict[str, Any] = {
        "filename": names.DECODER,
        "num_hidden_layers": len(plan.model.layers) + bool(plan.length.states),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_size": head_dim,
    }
    if plan.model.media:
        decoder["hidden_size"] = plan.model.media.image.program.result.width
    if plan.session_options:
        decoder["session_options"] = dict(plan.session_options)
    if rings := [state for state in plan.states if state.update == "ring"]:
        decoder["sliding_window"] = {
            # genai allocates the sum of these two, and reads a slack of 0 as its own default.
            "window_size": rings[0].shape[1] - 1,
            "cache_slack": 1,
            "layers": sorted({ring.layer for ring in rings}),
            "slide_key_value_cache": False,
            "slide_inputs": False,
        }
    return decoder


def _media(media: Media) -> dict[str, Any]:
    speech = {"filename": names.AUDIO, "config_filename": _AUDIO_PROCESSOR}
    config: dict[str, Any] = {
        "embedding": {"filename": names.EMBEDDING},
        "vision": {"filename": names.VISION, "config_filename": _IMAGE_PROCESSOR},
        "speech": speech if media.audio else dict.fromkeys(speech, ""),
    }
    if isinstance(layout := media.image.layout, PatchGrid):
        start, token = media.image.marker[:2]
        config |= {"vision_start_token_id": start, "image_token_id": token}
        config["vision"] |= {
            "patch_size": layout.patch,
            "spatial_merge_size": layout.merge,
            "inputs": {"image_grid_thw": "image_grid_thw"},  # without it, two images fail
        }
    return config
