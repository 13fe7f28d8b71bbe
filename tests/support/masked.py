"""A two-layer decoder with any mask, random weights, and the NumPy evaluation to compare with."""

import numpy as np
from hypothesis import strategies as st
from safetensors.numpy import save_file

import attnc
from attnc.frontend.load import load
from attnc.verification.numpy_model import NumpyModel

HEADS, VOCAB = 4, 40
BLOCK = 7  # runs of this token are blocks
TEXT = range(10, VOCAB)

_GROUP = {"kv_heads": 2, "head_dim": 16, "rope": "rotary(base = 100)", "sinks": ""}
_SPEC = """\
kv 1
import std.masks
import std.rope

let image = runs_of([{block}])

attention a {{
  heads = {heads}
  kv_heads = {kv_heads}
  head_dim = {head_dim}
  rope = {rope}
  mask = {mask}
  {fields}
}}

fn block(x, layer) = within ["layers", layer.index] {{
  let h = rms_norm(x)
  let kv = {head_dim} * layer.kv_heads
  let mixed = attend(layer, linear(h, "q", {width}), linear(h, "k", kv), linear(h, "v", kv){sinks})
  x + linear(mixed, "o", 32)
}}

fn forward(tokens, layers) {{
  let x = lookup(tokens, weight("embed.weight", [{vocab}, 32]))
  linear(fold(layers, x, block), "head", {vocab})
}}

model {{ weights = "checkpoint", decoder = forward, layers = [a, a], stop_tokens = [1] }}
cache {{ {cache} }}
target cpu {{ ort = "1.32" }}
"""


def write(folder, mask="causal", fields="", cache="capacity = 64", **group):
    path = folder / "spec.kv"
    values = {"mask": mask, "fields": fields, "cache": cache, **_GROUP, **group}
    values["width"] = HEADS * values["head_dim"]
    path.write_text(_SPEC.format(block=BLOCK, heads=HEADS, vocab=VOCAB, **values))
    return path


class Masked:
    def __init__(self, folder, mask="causal", fields="", cache="capacity = 64", **group):
        self.spec = write(folder, mask, fields, cache, **group)
        self.model = load(self.spec, {}).model
        random = np.random.default_rng(0)
        self.weights = {
            weight.name: random.normal(0, 0.25, weight.shape).astype(np.float32)
            for weight in self.model.weights
        }
        (folder / "checkpoint").mkdir(exist_ok=True)
        save_file(self.weights, folder / "checkpoint" / "model.safetensors")
        self.reference = NumpyModel(self.model, lambda weight: self.weights[weight.name])

    def compile(self, **options):
        return attnc.compile(self.spec, self.spec.with_name("out"), **options).folder

    def driver(self, batch=1, **options):
        return attnc.Driver(self.compile(**options), batch=batch, provider="cpu", threads=1)


def text(count, seed=0):
    return np.random.default_rng(seed).choice(TEXT, count).tolist()


def largest_error(session, reference, rows, turns):
    """Feed each row in steps of the given lengths, and compare each step's last logits."""
    expected = [np.asarray(reference(row)) for row in rows]
    done, errors = np.zeros(len(rows), int), []
    for counts in turns:
        got = session.step(
            [row[at : at + n] for row, at, n in zip(rows, done, counts, strict=True)]
        )
        done += counts
        errors += [np.abs(got[i] - expected[i][at - 1]).max() for i, at in enumerate(done)]
    return np.max(errors)


def _joined(parts, *operators):
    return st.tuples(parts, st.sampled_from(operators), parts).map(
        lambda p: "({} {} {})".format(*p)
    )


_small = st.integers(1, 9)
terms = st.recursive(
    st.sampled_from(["q", "k", "(q - k)", "head"]) | st.integers(0, 12).map(str),
    lambda inner: (
        _joined(inner, "+", "-", "*")
        | st.builds("({} {} {})".format, inner, st.sampled_from(["//", "%"]), _small)
        | st.builds("{}({}, {})".format, st.sampled_from(["min", "max"]), inner, inner)
        | inner.map("abs({})".format)
    ),
    max_leaves=4,
)
predicates = st.recursive(
    st.sampled_from(["causal", "(not (k > q))", "same_block(image)", "prefix(3)"])
    | st.builds("{}({})".format, st.sampled_from(["window", "chunked", "first"]), _small)
    | _joined(terms, "<", "<=", ">", ">=", "==", "!="),
    lambda inner: _joined(inner, "and", "or") | inner.map("(not {})".format),
    max_leaves=4,
)
_CACHEABLE = [
    "causal and {}",
    "causal and window(6) and {}",
    "(causal or same_block(image)) and {}",
    "causal and window(5) and {} or same_block(image)",
    "k == q or causal and {}",
]
cacheable = st.builds(str.format, st.sampled_from(_CACHEABLE), predicates)
biases = st.builds(
    "select({}, {} / 16, alibi(4))".format, predicates, terms.map("min({}, 40)".format)
)
