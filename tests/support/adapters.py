"""Adapters that PEFT itself makes for the tiny models, with every trained tensor random."""

import copy
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import attnc
from tests.support.tiny import tiny

ATTENTION = ["q_proj", "v_proj"]


@dataclass(frozen=True)
class Tuned:
    """`model` is the one that was saved, with its adapter unmerged."""

    folder: Path
    model: object = field(repr=False)

    def logits(self, ids):
        import torch

        with torch.no_grad():
            return self.model(input_ids=torch.tensor([ids]), use_cache=False).logits[0].numpy()


def tuned(name, folder, *, vocab=None, seed=0, **config):
    """`config` goes to `LoraConfig`. `vocab` resizes the model first."""
    import peft
    import torch

    torch.manual_seed(seed)
    base = copy.deepcopy(tiny(name).model)
    if vocab:
        base.resize_token_embeddings(vocab, mean_resizing=False)
    settings = {"r": 4, "lora_alpha": 6, "target_modules": ATTENTION} | config
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", **settings))
        with torch.no_grad():
            for parameter in model.parameters():
                if parameter.requires_grad:
                    parameter += 0.05 * torch.randn_like(parameter)
        model.save_pretrained(folder)
    return Tuned(Path(folder), model.eval())


def assert_merges(name, own, scratch):
    """The compiled model gives the tuned one's logits, which are not the base's."""
    base = tiny(name)
    folder = attnc.compile(base.spec, scratch / "out", adapter=own.folder, capacity=64).folder
    ids = base.tokens(12)
    want = own.logits(ids)[-1]
    assert np.abs(want - base.logits(ids)[-1]).max() > 0.02
    np.testing.assert_allclose(attnc.Driver(folder, threads=1).step([ids])[0], want, atol=1e-3)
