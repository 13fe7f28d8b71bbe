"""Gemma-4's image overlay: on which layers, under which flag, and by which rule."""

import numpy as np
import pytest
import torch

import attnc
from attnc.frontend.load import load
from attnc.resources import SPECS
from attnc.verification.numpy_masks import visible
from tests.support.parity import assert_parity
from tests.support.tiny import make, tiny
from tests.support.tiny_tokenizer import IMAGE

KINDS = {"local": "sliding_attention", "global": "full_attention"}


def with_images(image, window):
    """Two images with one token between them, the second longer than the window."""
    return [20] * 3 + [image] * 4 + [20] + [image] * (window + 4) + [20] * 3


def masks_of(model, ids):
    return {KINDS[group.name]: visible(group.mask, ids, 1)[0] for group in model.groups}


def masks_in_forward(model, ids, image):
    """The mask that each type of layer receives in transformers' forward call."""
    seen, decoder = {}, model.model.language_model
    hook = decoder.register_forward_pre_hook(
        lambda _, __, named: seen.update(named["attention_mask"]), with_kwargs=True
    )
    row = torch.tensor([ids])
    with torch.no_grad():
        model(input_ids=row, mm_token_type_ids=(row == image).int(), use_cache=False)
    hook.remove()
    return seen


def assert_same(ours, theirs):
    assert ours.keys() == theirs.keys()
    for kind, mask in ours.items():
        assert np.array_equal(mask, theirs[kind][0, 0].numpy() == 0), kind


@pytest.mark.parametrize("flag", ["vision", None])
def test_the_overlay_follows_the_config_and_is_on_sliding_layers_only(flag, tmp_path):
    checkpoint = make("gemma4-31b", tmp_path / "model", use_bidirectional_attention=flag)
    ids = with_images(IMAGE, checkpoint.window)
    ours = masks_of(load(checkpoint.spec, {}).model, ids)
    assert_same(ours, masks_in_forward(checkpoint.model, ids, IMAGE))
    assert np.triu(ours["sliding_attention"], 1).any() == (flag == "vision")
    assert not np.triu(ours["full_attention"], 1).any()


def test_each_ready_12b_spec_has_the_rule_that_it_names(tmp_path):
    image, window = 258880, 1024
    model = make("gemma4", tmp_path / "model", sliding_window=window).model
    ids, tiny_ids = with_images(image, window), with_images(IMAGE, window)
    default = masks_of(load(SPECS / "gemma4-transformers.kv", {}).model, ids)
    assert_same(default, masks_in_forward(model, tiny_ids, IMAGE))

    types = (torch.tensor([ids]) == image).int()
    static = model.create_masks_for_generate(
        config=model.config,
        inputs_embeds=torch.zeros(1, len(ids), 1),
        attention_mask=None,
        cache=None,
        position_ids=None,
        mm_token_type_ids=types,
    )
    ours = masks_of(load(SPECS / "gemma4.kv", {}).model, ids)
    assert_same(ours, static)
    assert all((ours[kind] != default[kind]).any() for kind in ours)


@pytest.mark.parametrize("form", ["internal", "external"])
def test_the_31b_layout_matches_transformers_on_image_blocks(form, tmp_path):
    model = tiny("gemma4-31b")
    compiled = attnc.compile(model.spec, tmp_path, form=form, capacity=64)
    blocks = ["adjacent blocks", "block in a second turn"]
    assert_parity(compiled.folder, model.logits, only=blocks)


def test_an_images_last_patch_reaches_its_first_but_not_the_text_before(tmp_path):
    model = tiny("gemma4")
    folder = attnc.compile(model.spec, tmp_path, capacity=64, logits="all").folder
    ids = [*model.tokens(3), *[IMAGE] * 5, *model.tokens(2)]
    pixels = np.random.default_rng(0).random((1, 5, 108), np.float32)
    positions = np.array([[[x, 0] for x in range(5)]])

    def logits(pixels):
        driver = attnc.Driver(folder, threads=1)
        driver.step([ids], media={"pixel_values": pixels, "pixel_position_ids": positions})
        return driver.output("logits")[0]

    other = np.concatenate([pixels[:, :-1], 1 - pixels[:, -1:]], axis=1)
    change = np.abs(logits(pixels) - logits(other)).max(axis=-1)
    assert change[:3].max() == 0
    assert change[3:].min() > 0.01
