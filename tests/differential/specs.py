"""Random specs: narrow models whose masks and windows have the sizes of real ones."""

BLOCK = 7  # runs of this token are blocks

_WINDOWS = (1, 2, 7, 63, 64, 100, 128, 129, 255, 256, 512, 1024)
_MASKS = (
    "causal",
    "causal",
    "causal and window({w})",
    "causal and window({w})",
    "causal and chunked({w})",
    "causal and (first({n}) or window({w}))",
    "causal or prefix({n})",
    "causal or same_block(image)",
    "window({w}) and (causal or same_block(image))",
    "(causal and window({w})) or same_block(image)",
    "causal and q - k < {w} * (head + 1)",
    "causal and (window({w}) or k % {n} == 0)",
    "causal and window({w}) and (q - k) % {n} != 1",
    "k < q and window({w} + 1)",  # the first query sees nothing
)
_ROPES = (
    "none",
    "rotary(base = 1e4)",
    "rotary(base = 500, fraction = 0.5)",
    "rotary(base = 1e4, interleaved = true)",
    "proportional(base = 1e6, fraction = 0.25)",
)
_FEED_FORWARDS = (
    'within "mlp" { gated_mlp(h, 48, silu) }',
    'within "mlp" { gated_mlp(h, 48, gelu_tanh, bias = true) }',
    'linear(relu(linear(h, "up", 40, bias = true)), "down", 32)',
    'within "mlp" { routed_mlp(h, expert_sizes(5, 2, 32)) }',
    'linear(softmax(linear(h, "up", 32), per = 8) * clamp(h, -1, 1), "down", 32)',
)
_RECUR = 'recur(layer, linear(h, "q", 16), key, value, decay, rate, key_heads = 2, scale = 0.3)'
_NORMS = ("rms_norm(x, name)", "rms_norm(x, name, offset = 1)", "layer_norm(x, name)")

_SPEC = """\
kv 1
import std.experts
import std.masks
import std.nn
import std.rope

let image = runs_of([{block}])
{groups}
fn norm(x, name) = {norm}

fn attention(x, layer) {{
  fn project(name, heads) = linear(x, name, heads * layer.head_dim, bias = {bias})
  fn normed(x, name) = {head_norm}
  let query = normed(project("q", layer.heads), "q_norm")
  let sinks = {sinks}
  let mixed = if layer.index == {borrower} then attend(layer, query, sinks = sinks) else attend(
    layer,
    query,
    normed(project("k", layer.kv_heads), "k_norm"),
    project("v", layer.kv_heads),
    sinks = sinks,
  )
  linear(mixed, "o", 32)
}}

fn stateful(x, layer) {{
  let h = silu(convolve(layer, x, "conv", taps = {taps}, bias = {bias}))
  let key = rms_norm(linear(h, "k", 16), per = 8) / 3
  let decay = -softplus(linear(h, "forget", 4)) / {memory}
  let rate = {rate}
  let value = linear(h, "v", 64)
  linear({stateful}, "o", 32)
}}

fn block(x, layer) = within ["layers", layer.index] {{
  let h = norm(x, "before")
  let x = x + (if layer.attends then {mixer} else stateful(h, layer))
  let h = norm(x, "between")
  x + {feed_forward}
}}

fn forward(tokens, layers) {{
  let x = fold(layers, embed(tokens, "embed", 64, 32) * 3, block)
  linear(norm(x, "norm"), "{head}", 64)
}}

model {{ weights = "random", decoder = forward, layers = [{layers}], stop_tokens = [1] }}
cache {{ needs = [{needs}] }}
target cpu {{ ort = "1.32" }}
"""


def random_spec(random, masks=_MASKS, windows=_WINDOWS):
    """Its text, and the lengths at which its masks change."""
    window, small = random.choice(windows), random.randint(2, 5)
    names = ["a", "b"][: random.randint(1, 2)]
    layers = [*names, *random.choices(names, k=random.randint(0, 1))]
    if random.random() < 0.3:
        layers.insert(random.randint(0, len(layers)), '"stateful"')
    borrower = len(layers) if random.random() < 0.2 else -1
    normed = "rms_norm(x, name, per = layer.head_dim)"
    text = _SPEC.format(
        block=BLOCK,
        groups="".join(_group(random, name, masks, window, small) for name in names),
        norm=random.choice(_NORMS),
        bias=random.choice(["true", "false"]),
        head_norm=random.choice(["x", normed]),
        sinks='weight("sinks", [layer.heads])' if random.random() < 0.2 else "none",
        borrower=borrower,
        mixer=random.choice(["attention(h, layer)", 'rms_norm(attention(h, layer), "after")']),
        taps=random.randint(2, 5),
        memory=random.choice([1, 50]),
        rate=random.choice(["none", 'sigmoid(linear(h, "rate", 4))']),
        stateful=random.choice(["value", _RECUR, _RECUR]),
        feed_forward=random.choice(_FEED_FORWARDS),
        head=random.choice(["embed", "head"]),
        layers=", ".join([*layers, *["borrow(a)"] * (borrower > 0)]),
        needs=random.choice(["", "", "graph_capture", "" if '"stateful"' in layers else "rewind"]),
    )
    return text, [window, window + small]


def _group(random, name, masks, window, small):
    heads = random.choice([1, 2, 4, 6])
    fields = {
        "heads": heads,
        "kv_heads": random.choice([n for n in (1, 2, 3, heads) if heads % n == 0]),
        "head_dim": random.choice([8, 16, 16, 24, 64, 264 if window < 200 else 32]),
        "rope": random.choice(_ROPES),
        "mask": random.choice(masks).format(w=window, n=small),
    }
    if random.random() < 0.15:
        fields["softcap"] = 2
    if random.random() < 0.15:
        fields["bias"] = f"alibi({heads})"
    return f"attention {name} {{ {', '.join(f'{k} = {v}' for k, v in fields.items())} }}\n"
