"""A decoder that is little more than one mixture of experts, and checkpoints in each layout."""

import numpy as np
from safetensors.numpy import save_file

import attnc
from attnc.commands.plan import plan
from tests.support.kv import completed, write

COUNT, ACTIVE, WIDTH = 6, 2, 64
SWIGLU = "fn(gate, up) = silu(gate) * up"
FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)

_FORWARD = """
import std.experts
fn forward(tokens, layers) {{
  let x = lookup(tokens, weight("table", [{hidden}, {hidden}]))
  let logits = in_f32 {{ linear(x, "router", {count}) }}
  let r = in_f32 {{ {router} }}
  let y = mix_experts(x, r.scores, {active}, {width}, {activate}, weights = r.weights, {arguments})
  let part = slice(y, 0, 32)
  y + 0 * sum(attend(layers[0], part, part, part))
}}
model {{ weights = ".", decoder = forward, layers = [a], stop_tokens = [1] }}
target cpu {{ ort = "1.32", {target} }}
"""


def spec(folder, arguments="", activate=SWIGLU, router=None, target="", **sizes):
    """Its logits are the mixture's result."""
    sizes = {"count": COUNT, "active": ACTIVE, "width": WIDTH, "hidden": WIDTH} | sizes
    router = router or f"softmax_router(logits, {sizes['active']})"
    given = {"arguments": arguments, "activate": activate, "router": router, "target": target}
    return write(folder, completed(_FORWARD.format(**given, **sizes)))


def planned(folder, *texts, options=None, **fields):
    return plan(spec(folder, *texts, **fields), **(options or {}))


class Mixture:
    """Random MXFP4 experts, so that every layout can hold the same ones. Matrices are [out, in]."""

    def __init__(self, count=COUNT, width=WIDTH, hidden=WIDTH):
        random = np.random.default_rng(0)
        shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
        self.table = random.normal(size=(hidden, hidden)).astype(np.float16).astype(np.float32)
        self.router = random.normal(0, 0.2, (count, hidden)).astype(np.float32)
        self.codes, self.exponents, self.matrices, self.biases = {}, {}, {}, {}
        for name, (rows, columns) in shapes.items():
            codes = self.codes[name] = random.integers(0, 16, (count, rows, columns), np.uint8)
            powers = random.integers(-7, -3, (count, rows, columns // 32))
            self.exponents[name] = (powers + 127).astype(np.uint8)
            self.matrices[name] = FP4[codes] * np.float32(2.0**powers).repeat(32, axis=-1)
            self.biases[name] = random.normal(0, 0.3, (count, rows)).astype(np.float32)

    def tensors(self, layout, *, bias=False, gated=True, transposed=False, interleaved=False):
        """`layout` is `each`, `stacked` or `mxfp4`."""
        found = {}
        for parts in (["gate", "up"] if gated else ["up"], ["down"]):
            name = f"experts.{'_'.join(parts)}_proj"
            codes, exponents, matrices, biases = (
                _joined([of[part] for part in parts], interleaved)
                for of in (self.codes, self.exponents, self.matrices, self.biases)
            )
            if layout == "each":
                kinds = {"weight": self.matrices} | ({"bias": self.biases} if bias else {})
                found |= {
                    f"experts.{expert}.{part}_proj.{kind}": own
                    for kind, of in kinds.items()
                    for part in parts
                    for expert, own in enumerate(of[part])
                }
                continue
            found |= {f"{name}_bias": biases} if bias else {}
            if layout == "stacked":
                found[name] = matrices.swapaxes(1, 2) if transposed else matrices
            else:
                packed = codes[..., ::2] + 16 * codes[..., 1::2]
                found[f"{name}_blocks"] = packed.reshape(*exponents.shape, 16)
                found[f"{name}_scales"] = exponents
        return found | {"table": self.table, "router.weight": self.router}

    def expected(self, token, activate=None, route=None, *, bias=False, weigh_input=False):
        """`route(logits)` gives the weight of each chosen expert, by its number."""
        x, total = self.table[token].astype(np.float64), 0
        for expert, weight in (route or softmax_of_best)(self.router @ x).items():

            def project(name, x, expert=expert):
                return self.matrices[name][expert] @ x + bias * self.biases[name][expert]

            given = x * weight if weigh_input else x
            inner = (activate or swiglu)(project("gate", given), project("up", given))
            total += project("down", inner) * (1 if weigh_input else weight)
        return total


def _joined(arrays, interleaved):
    first = arrays[0]
    return np.stack(arrays, axis=1 + interleaved).reshape(len(first), -1, *first.shape[2:])


def swiglu(gate, up):
    return gate / (1 + np.exp(-gate)) * up


def softmax_of_best(logits):
    best = np.argsort(logits)[-ACTIVE:]
    return dict(zip(best, np.exp(logits[best]) / np.exp(logits[best]).sum(), strict=True))


def save(folder, tensors):
    save_file(
        {k: np.ascontiguousarray(v) for k, v in tensors.items()}, folder / "model.safetensors"
    )


def results(path, tokens, **options):
    """[tokens, width] from the compiled spec: a step of all but one token, then one of the last."""
    compiled = attnc.compile(path, path.with_name("out"), capacity=32, logits="all", **options)
    driver = attnc.Driver(compiled.folder, provider="cpu", threads=1)
    driver.step([tokens[:-1]])
    return np.concatenate([driver.output("logits")[0], driver.step([tokens[-1:]])])
