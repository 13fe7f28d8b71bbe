"""Compares a loaded spec with the model that transformers builds, weightless, from a config."""

import json
from fnmatch import fnmatchcase

import numpy as np
import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion
from transformers.masking_utils import create_masks_for_generate

import attnc
from attnc.frontend.load import load
from attnc.ir.program import Norm, weights_of
from attnc.verification.numpy_masks import visible

_LONGEST_WINDOW = 4096


def checkpoint(folder, settings):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(settings))
    return folder


def resaved(source, folder):
    """The config in the spelling of the installed transformers."""
    transformers.AutoConfig.from_pretrained(source).save_pretrained(folder)
    return folder


def model_from_init(source, spec):
    warnings = []
    model = load(attnc.init(source, spec, on_warning=warnings.append), {}).model
    assert not warnings
    return model


def weightless(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")


def assert_same(model, reference):
    decoder = getattr(reference.model, "language_model", reference.model)
    assert model.positions == decoder.config.max_position_embeddings
    _same_tensors(model, reference)
    _same_attention(model, decoder)
    _same_masks(model, decoder.config)
    _same_rotations(model, decoder)

    norms = (t.op for t in model.decoder.tensors if isinstance(t.op, Norm))
    assert {norm.eps for norm in norms} == {decoder.config.rms_norm_eps}


def assert_same_tower(model, folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        reference = transformers.AutoModelForImageTextToText.from_config(config)
    parts = ("vision_tower.", "embed_vision.", "multi_modal_projector.", "visual.")
    stored = {n: t for n, t in reference.state_dict().items() if n[6:].startswith(parts)}
    wanted = weights_of(model.media.image.program.tensors)
    assert {n: tuple(t.shape) for n, t in stored.items()} == {w.name: w.shape for w in wanted}


def _same_tensors(model, reference):
    stored = dict(reference.state_dict())
    if reference.lm_head.weight is reference.get_input_embeddings().weight:
        del stored["lm_head.weight"]
    wanted = {weight.name: weight.shape for weight in model.weights}
    found = {}
    for name, tensor in revert_weight_conversion(reference, stored).items():
        renamed = (new + name[len(old) :] for old, new in model.renames if name.startswith(old))
        name = next(renamed, name)
        if name in wanted or not any(fnmatchcase(name, i.pattern) for i in model.ignored):
            found[name] = tuple(tensor.shape)
    assert found == wanted


def _same_attention(model, decoder):
    config = decoder.config
    modes = getattr(config, "kv_sharing_modes", [None] * len(decoder.layers))
    for layer, block, mode in zip(model.layers, decoder.layers, modes, strict=True):
        theirs, group = block.self_attn, layer.group
        assert group.heads == config.num_attention_heads
        assert group.heads // group.kv_heads == theirs.num_key_value_groups
        assert group.head_dim == theirs.head_dim
        assert np.isclose(group.scale, theirs.scaling, rtol=1e-12, atol=0)
        assert group.softcap == getattr(theirs, "attn_logit_softcapping", None)
        assert (layer.lender is not None) == (mode == "reuse")
        if layer.lender is not None:
            assert modes[layer.lender] == "store"


def _same_masks(model, config):
    window = getattr(config, "sliding_window", None) or 0
    length = (window if window <= _LONGEST_WINDOW else 0) + 4
    theirs = create_masks_for_generate(config, torch.zeros(1, length, 1), None, None)
    last = range(length - 3, length)
    for group, kind in _groups_and_kinds(model, config):
        mask = theirs[kind] if isinstance(theirs, dict) else theirs
        ours = visible(group.mask, [0] * length, 1, last)[0]
        assert np.array_equal(ours, mask[0, 0, last.start :].numpy() == 0)


def _same_rotations(model, decoder):
    rotary = type(decoder.rotary_emb)(decoder.config)
    for group, kind in _groups_and_kinds(model, decoder.config):
        by_kind = [kind] if isinstance(rotary.rope_type, dict) else []
        cos, sin = (
            t[0, 0].double().numpy() for t in rotary(torch.ones(1), torch.ones(1, 1), *by_kind)
        )
        # At position 1 each angle is its frequency. Most families list them twice.
        ours = np.tile(group.rope.frequencies, 1 if decoder.config.model_type == "gpt_oss" else 2)
        np.testing.assert_allclose(ours, np.arctan2(sin, cos), rtol=1e-5)
        np.testing.assert_allclose(group.rope.scale, np.hypot(sin, cos), rtol=1e-6)
        assert not group.rope.interleaved


def _groups_and_kinds(model, config):
    kinds = getattr(config, "layer_types", None) or [None] * len(model.layers)
    return {(layer.group, kind) for layer, kind in zip(model.layers, kinds, strict=True)}
