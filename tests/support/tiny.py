"""Tiny random checkpoints with each family's real structure, saved by transformers.

Every stored tensor is random, and the scales are chosen so that a wrong window, norm or RoPE moves
the logits by far more than 1e-3, while f32 rounding moves them by far less.
"""

import atexit
import copy
import functools
import importlib
import json
import pkgutil
import re
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import attnc
from tests.support import configs, tiny_tokenizer
from tests.support.tiny_configs import CONFIGS, WINDOW
from tests.support.tiny_tokenizer import FIRST_TEXT_TOKEN, IMAGE, VIDEO

NAMES = tuple(CONFIGS)
_MODULES = [
    importlib.import_module(module.name)
    for module in pkgutil.iter_modules(configs.__path__, f"{configs.__name__}.")
]
_DEFINED_IN = {name: module for module in _MODULES for name in module.CONFIGS}
MORE_CONFIGS = {name: module.CONFIGS[name] for name, module in _DEFINED_IN.items()}


@dataclass(frozen=True)
class Tiny:
    """`window` is the same for all, though some have none. `vocab` counts the special ids too."""

    folder: Path
    window: int
    vocab: int

    @functools.cached_property
    def spec(self):
        """The spec that `attnc init` writes, beside the folder.

        It leaves an image tower out and reads placeholders as text, as released specs do.
        `tests.support.towers` has checkpoints for the towers.
        """
        spec = self.folder.with_name(f"{self.folder.name}.kv")
        config = json.loads((self.folder / "config.json").read_text())
        if "vision_config" not in config:
            return attnc.init(self.folder, spec)
        if config["model_type"] != "gemma4_unified":
            del config["vision_config"]
        (own := self.folder / "text_config.json").write_text(json.dumps(config))
        text = attnc.init(own, spec).read_text()
        own.unlink()
        spec.write_text(re.sub(r"  placeholders = .*\n", "", text))
        return spec

    @functools.cached_property
    def model(self):
        """The checkpoint as transformers loads it. Only eager attention applies a softcap."""
        import transformers

        config = transformers.AutoConfig.from_pretrained(self.folder)
        loader = getattr(transformers, config.architectures[0])
        model = loader.from_pretrained(self.folder, attn_implementation="eager", dtype="float32")
        if config.model_type == "gemma4":
            # A text decoder reads placeholders as text, where transformers would read pads.
            model.config.image_token_id = model.config.video_token_id = -1
            model.config.audio_token_id = -1
        return model

    def tokens(self, count, seed=0):
        """Random text: no pad, stop or media ids."""
        return np.random.default_rng(seed).integers(FIRST_TEXT_TOKEN, self.vocab, count).tolist()

    def greedy(self, prompt, count):
        """transformers' next tokens, through any stop token."""
        reply = []
        for _ in range(count):
            reply.append(int(self.logits([*prompt, *reply])[-1].argmax()))
        return reply

    def logits(self, ids, **inputs):
        """transformers' logits for one row, [len, vocab]. `inputs` go to its forward call."""
        import torch

        with torch.no_grad():
            row = torch.tensor([[int(i) for i in ids]])
            if self.model.config.model_type == "gemma4":
                inputs.setdefault("mm_token_type_ids", (row == IMAGE) + 2 * (row == VIDEO))
            return self.model(input_ids=row, use_cache=False, **inputs).logits[0].numpy()


@functools.cache
def tiny(name):
    """The checkpoint of that name, made once in a test session. Do not change its files."""
    root = Path(tempfile.mkdtemp(prefix="attnc-tiny-"))
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    return make(name, root / name)


def make(name, folder, *, seed=0, **overrides):
    """Write a checkpoint. `overrides` change its config, or its `text_config` if it has one.

    A key that the config has at the top level, such as `vision_config`, replaces that one.
    """
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    settings = copy.deepcopy((CONFIGS | MORE_CONFIGS)[name])
    for key, value in overrides.items():
        (settings if key in settings else settings.get("text_config", settings))[key] = value
    config = transformers.AutoConfig.for_model(**settings)
    model = getattr(transformers, settings["architectures"][0])(config)

    generator = torch.Generator().manual_seed(seed)
    own = getattr(_DEFINED_IN.get(name), "distribution", lambda *_: None)
    with torch.no_grad():
        for key, tensor in model.state_dict().items():
            described = key, tensor, config.get_text_config()
            mean, deviation = own(*described) or _distribution(*described)
            tensor.normal_(mean, deviation, generator=generator)

    folder = Path(folder)
    model.save_pretrained(folder)
    vocab = config.get_text_config().vocab_size
    tiny_tokenizer.write(folder, vocab)
    return Tiny(folder, WINDOW, vocab)


def _distribution(key, tensor, config):
    if key.endswith("layer_scalar"):
        return 0.8, 0.1
    if tensor.ndim == 0:  # a tower's clipping bounds
        return 0.0, 1.0
    if key.endswith("bias"):
        return 0.0, 0.3
    if tensor.ndim == 1:
        adds_one = config.model_type in ("gemma2", "gemma3_text")
        if key.endswith("model.norm.weight"):
            # With mixed signs, a tied head does not just predict its input again.
            return 0.0 - adds_one, 1.0
        # Gemma-4 does not scale its scores, and leaves that to these two norms.
        unscaled = config.model_type.startswith("gemma4") and key.endswith(
            ("q_norm.weight", "k_norm.weight")
        )
        gain = (2 / len(tensor) ** 0.5) ** 0.5 if unscaled else 1.0
        return gain - adds_one, 0.25 * gain
    inputs = tensor.shape[0 if ".c_" in key else -1]  # GPT-2's layers are [in, out]
    if key.endswith(("embed_tokens.weight", "wte.weight", "lm_head.weight")):
        return 0.0, 2 / inputs**0.5
    return 0.0, 1.2 / inputs**0.5
