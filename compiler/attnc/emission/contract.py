"""What a driver must know of a model, from the graph's own plan."""

from __future__ import annotations

from attnc import manifest as schema
from attnc.emission import names
from attnc.ir import masks
from attnc.ir.model import Encoder, Media
from attnc.ir.patches import PatchGrid, WholeImages
from attnc.ir.state import State
from attnc.lowering.embedding import HOST_EMBEDDING
from attnc.lowering.plan import AlikeLayers, GroupPlan, Plan


def contract_of(plan: Plan) -> schema.Contract:
    model, states = plan.model, plan.states
    contract: schema.Contract = {
        "provider": plan.target.provider,
        "dtype": plan.target.dtype,
        "quant": plan.target.quant,
        "io": plan.io,
        "logits": plan.logits,
        "capacity": plan.capacity,
        "vocab": model.vocab,
        "fixed_buffers": plan.fixed_buffers,
        "windows": sorted({p.facts.window for p in plan.groups if p.facts.window < plan.capacity}),
        "block_tokens": [list(b.tokens) for b in model.blocks if isinstance(b, masks.Runs)],
        "prefix": max((b.length for b in model.blocks if isinstance(b, masks.Prefix)), default=0),
        "media": _media(plan, model.media) if model.media else None,
        "scores": [names.scores(layer.index) for layer in model.attending if layer.group.scores],
        "states": [_state(state) for state in states],
        "session_options": {
            k: v for k, v in plan.session_options.items() if k != "provider_options"
        },
        "kernels": [_kernels(g, alike) for g in plan.groups for alike in plan.kernels(g)],
        "batch_turns": all(planned.form != "gqa" for planned in plan.groups),
        "abilities": {need: why is None for need, why in plan.abilities.items()},
    }
    if plan.length.states:
        contract["length_states"] = [_state(state) for state in plan.length.states]
    if plan.storage.experts:
        contract["experts"] = True
    if model.refused:
        contract["refused_tokens"] = list(model.refused)
    return contract


def _state(state: State) -> schema.StateEntry:
    assert state.dtype
    return {
        "name": state.name,
        "output": state.output,
        "layer": state.layer,
        "shape": list(state.shape),
        "dtype": state.dtype,
        "update": state.update,
        "rewindable": state.rewindable,
        "reach": state.reach,
    }


def _kernels(planned: GroupPlan, alike: AlikeLayers) -> schema.KernelEntry:
    return {
        "group": planned.group.name,
        "layers": alike.layers,
        "prefill": alike.predicted["prefill"].kernel,
        "decode": alike.predicted["decode"].kernel,
    }


def _media(plan: Plan, media: Media) -> schema.MediaEntry:
    return {
        "hidden": media.image.program.result.width,
        "image_token": media.image.token,
        "patch_width": media.image.input_width,
        "audio_token": media.audio.token if media.audio else None,
        "samples_per_token": media.audio.input_width if media.audio else None,
        "host_embedding": plan.uses(HOST_EMBEDDING.name),
        "images": _images(media.image, plan.model.spatial),
    }


def _images(encoder: Encoder, spatial: bool) -> schema.ImagesEntry:
    entry: schema.ImagesEntry = {
        "inputs": "list",
        "merge": encoder.merge,
        "side": None,
        "patch": None,
        "marker": list(encoder.marker or [encoder.token]),
        "mixes_patches": encoder.mixes_patches,
        "spatial": spatial,
    }
    match encoder.layout:
        case PatchGrid(patch):
            entry["inputs"], entry["patch"] = "grid", patch
        case WholeImages(side, patch):
            entry["inputs"], entry["side"], entry["patch"] = "whole", side, patch
    return entry
