"""Small checkpoints written without torch, for tests that need to change or damage one."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from attnc.frontend.load import load

VOCAB = 64
HIDDEN = 48  # not a whole number of quantisation blocks

SPEC = """\
kv 1
attention all { heads = 2, kv_heads = 1, head_dim = 16, mask = k <= q }

fn block(x, layer) = within ["layers", layer.index] {
  let h = rms_norm(x, "norm", offset = 1)
  let query = linear(h, "q", 32, bias = true)
  let mixed = attend(layer, query, linear(h, "k", 16), linear(h, "v", 16, bias = true))
  x + linear(mixed, "o", 48, transposed = true) * weight("gain", [48])
}

fn forward(tokens, layers) {
  let x = lookup(tokens, weight("embed.weight", [64, 48]))
  linear(fold(layers, x, block), "embed", 64)
}

model {
  weights = "checkpoint"
  decoder = decoder(forward, ignore = [["tower.*", "no images"]], renames = [["text.", ""]])
  layers = repeat(all, 2)
  positions = 64
}

target cpu { ort = "1.32" }
"""

_LAYER = {
    "norm.weight": (HIDDEN,),
    "q.weight": (32, HIDDEN),
    "q.bias": (32,),
    "k.weight": (16, HIDDEN),
    "v.weight": (16, HIDDEN),
    "v.bias": (16,),
    "o.weight": (32, HIDDEN),
    "gain": (HIDDEN,),
}


def random_tensors(seed=0):
    shapes = {f"layers.{i}.{name}": shape for i in range(2) for name, shape in _LAYER.items()}
    shapes["embed.weight"] = (VOCAB, HIDDEN)
    random = np.random.default_rng(seed)
    return {name: random.normal(0, 0.2, shape).astype(np.float32) for name, shape in shapes.items()}


@dataclass
class Handmade:
    """A spec, its checkpoint and a place for the output, side by side under `root`."""

    root: Path

    def __post_init__(self):
        self.spec = self.root / "model.kv"
        self.folder = self.root / "checkpoint"
        self.file = self.folder / "model.safetensors"
        self.out = self.root / "out"
        self.tensors = random_tensors()
        self.folder.mkdir(parents=True)
        self.spec.write_text(SPEC)
        self.save()

    def save(self, tensors=None):
        save_file(self.tensors if tensors is None else tensors, self.file)

    def enlarge_vocabulary(self, vocab=16384):
        self.edit("[64, 48]", f"[{vocab}, 48]")
        self.edit('"embed", 64', f'"embed", {vocab}')
        table = np.random.default_rng(0).normal(0, 0.2, (vocab, HIDDEN))
        self.tensors["embed.weight"] = table.astype(np.float32)
        self.save()

    def shard(self):
        """Replace the one file with two shards, and return their index's `weight_map`."""
        self.file.unlink()
        files = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(self.tensors)}
        for file in set(files.values()):
            held = {name: t for name, t in self.tensors.items() if files[name] == file}
            save_file(held, self.folder / file)
        self.json("model.safetensors.index.json", weight_map=files)
        return files

    def json(self, name, **content):
        (self.folder / name).write_text(json.dumps(content))

    def edit(self, old, new):
        text = self.spec.read_text()
        assert old in text
        self.spec.write_text(text.replace(old, new))

    def model(self):
        return load(self.spec, {}).model


def contents(folder):
    """Every file under a folder, by relative path."""
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}
