"""PEFT names tensors as transformers has them in memory, which is not always as on disk."""

from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import attnc
from attnc.checkpoints.adapters import adapted, open_weights
from attnc.checkpoints.peft import WEIGHTS
from attnc.checkpoints.tensors import open_checkpoint
from attnc.frontend.load import load
from tests.support.adapters import tuned
from tests.support.tiny import MORE_CONFIGS, NAMES, tiny

USUAL = ("gemma4", "phimoe")
FAMILIES = [
    pytest.param(name, marks=() if name in USUAL else pytest.mark.matrix)
    for name in (*NAMES, *MORE_CONFIGS)
]


@pytest.mark.parametrize("name", FAMILIES)
def test_every_weight_is_what_peft_merges(tmp_path, name):
    import torch
    from transformers.pytorch_utils import Conv1D

    base = tiny(name)
    kinds = torch.nn.Linear, Conv1D
    linears = [n for n, module in base.model.named_modules() if isinstance(module, kinds)]
    # PEFT refuses Mamba's `out_proj`, and does not untie a head when it merges.
    linears = [n for n in linears if not n.endswith(("out_proj", "lm_head", "embed_out"))]
    tensors = base.model.named_parameters()
    stacks = [n for n, t in tensors if t.ndim == 3 and ".experts." in n]
    own = tuned(name, tmp_path / "tuned", target_modules=linears, target_parameters=stacks)
    own.model.merge_and_unload().save_pretrained(tmp_path / "merged")

    spec = load(base.spec, {"adapter": own.folder})
    got = open_weights(base.folder, adapted(spec).model)
    want = open_checkpoint(tmp_path / "merged", replace(spec.model, adapter=None))
    for weight in spec.model.weights:
        assert np.allclose(got.read(weight), want.read(weight), 0, 1e-5), weight.name


def test_an_unknown_tensor_of_an_encoder_that_is_compiled_is_refused(tmp_path):
    own = tuned("gemma4", tmp_path / "tuned", target_modules=["patch_dense"])
    tensors = load_file(own.folder / WEIGHTS)
    save_file({n.replace("_dense", "_next"): t for n, t in tensors.items()}, own.folder / WEIGHTS)
    with pytest.raises(attnc.AttncError, match=r"patch_next\.weight`, which the model lacks"):
        attnc.compile(tiny("gemma4").spec, tmp_path / "out", adapter=own.folder)


@pytest.mark.parametrize("switchable", [False, True])
def test_changes_to_an_encoder_that_is_left_out_are_counted(tmp_path, switchable):
    own = tuned("gemma4-31b", tmp_path / "tuned", target_modules=["o_proj.linear", "input_proj"])
    count = len(load_file(own.folder / WEIGHTS)) // 2
    given = {"switchable_adapters": {"a": own.folder}} if switchable else {"adapter": own.folder}
    model = adapted(load(tiny("gemma4-31b").spec, given)).model
    assert f"and {count - 1} more" in open_weights(tiny("gemma4-31b").folder, model).notes[-1]


def test_one_tensor_under_two_names(tmp_path):
    own = tuned("mistral3", tmp_path / "tuned")
    tensors = load_file(own.folder / WEIGHTS)
    names = "model.language_model.", "language_model.model."
    older = {name.replace(*names): tensor for name, tensor in tensors.items()}
    save_file(tensors | older, own.folder / WEIGHTS)
    with pytest.raises(attnc.AttncError, match="under two names"):
        adapted(load(tiny("mistral3").spec, {"adapter": own.folder}))
