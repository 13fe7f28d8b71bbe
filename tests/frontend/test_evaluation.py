"""What right specs mean."""

import math
from pathlib import Path

import pytest

from attnc.frontend.load import load
from attnc.ir import masks
from attnc.ir.program import Attend, Constant, Elementwise, Linear, WithMedia
from attnc.resources import SPECS
from tests.support.kv import completed, loaded, refusal, write

Q, K = masks.Q, masks.K


@pytest.mark.parametrize(
    "claim",
    [
        "8k == 8192 and 8K == 8192 and 262_144 == 256k and 1e-06 == 0.000001",
        "1 + 2 * 3 == 7 and 10 - 3 - 2 == 5 and 2 ** 3 ** 2 == 512",
        "-2 ** 2 == -4 and 2 ** -1 == 0.5",
        "7 // 2 == 3 and -7 // 2 == -4 and -7 % 2 == 1 and 7 / 2 == 3.5",
        "not 1 > 2 and (true or false and false)",
        "not (false and 1 // 0 == 0) and (true or 1 // 0 == 0)",
        "(if false then 1 // 0 else if true then 2 else 3) == 2",
        '"a" + "\\u00e9" + text(12) == "aé12"',
        "[1, [2]] + [3] == [1, [2], 3] and [1] != [1, 2] and [4, 5, 6][-1] == 6",
        "[2 * i for i in range(3)] == [0, 2, 4] and len(repeat(none, 3)) == 3",
        "cycle([1, 2, 3], 5) == [1, 2, 3, 1, 2] and cycle([1, 2, 3], 2) == [1, 2]",
        '2 in [1, 2] and 3 not in [1, 2] and not 1 in [] and "a" in ["a"] and [1] in [none, [1]]',
        "[i for i in range(6) if i % 2 == 0 and i not in [2]] == [0, 4]",
        '{\n require(true, "no")\n if false then require(false, "no")\n 1 } == 1',
        "fold([1, 2, 3], 0, fn(n, digit) = 10 * n + digit) == 123",
        "floor(-1.5) == -2 and ceil(1.5) == 2 and abs(-3) == 3 and min(1, 2) < max(1, 2)",
        f"sqrt(9) == 3 and log(2) == {math.log(2)} and pi == {math.pi}",
        "record(model = 1, mask = record(in = 2)).mask.in == 2",
        "(fn(a, b = a + 1, c = 0) = [a, b, c])(1, c = 5) == [1, 2, 5]",
        "{\n let x = 1\n fn f() = x\n let x = x + 1\n [f(), x] } == [1, 2]",
        "[f() for f in [fn() = i for i in range(2)]] == [0, 1]",
        "{\n fn twice(f, x) = f(f(x))\n twice(fn(x) = twice(fn(y) = y + 1, x), 0) } == 4",
        "silu == silu and silu != relu and silu != none and q != none and 0 != none",
        'size(100, small = 8) == 100 and require(true, "unused", 3) == 3',
    ],
)
def test_claim(claim, tmp_path):
    assert loaded(tmp_path, f"feature holds = {claim}").features == {"holds": True}


def test_keywords_are_ordinary_names_elsewhere(tmp_path):
    words = ["kv", "import", "model", "cache", "target", "mask", "bias", "feature", "attention"]
    words += ["then", "else", "for", "in", "and", "or"]
    text = "".join(f"let {word} = 1\n" for word in words)
    spec = loaded(tmp_path, f"{text}cache {{ capacity = {' + '.join(words)} }}")
    assert spec.cache.capacity == len(words)


def test_lines_continue(tmp_path):
    text = """
    let n =
      1 +  # a comment in the middle

      2
    let m = if n == 3
      and true
      then max(
        n
        * 2,
        0,
      )
      else 0
    cache
    {
      capacity = m, form = external,
    }
    """
    assert loaded(tmp_path, text).cache.capacity == 6


def test_names_are_lazy_and_in_any_order(tmp_path):
    text = "cache { capacity = late }\nlet unused = 1 // 0\nlet late = 5"
    assert loaded(tmp_path, text).cache.capacity == 5


@pytest.mark.parametrize(
    ("written", "tree"),
    [
        ("q >= k", masks.CAUSAL),
        ("not (k > q)", masks.Not(masks.Compare("<", Q, K))),
        ("k != q", masks.Not(masks.Compare("==", K, Q))),
        ("true and k <= q and true or false", masks.CAUSAL),
        ("k <= q and false", masks.Truth(False)),
        ("true", masks.Truth(True)),
        ("k < 2 + 2", masks.Compare("<", K, masks.Number(4))),
        ("together(runs_of([7, 3, 7]))", masks.SameBlock(masks.Runs((3, 7)))),
    ],
)
def test_mask(written, tree, tmp_path):
    spec = loaded(tmp_path, f"attention a {{ heads = 4, head_dim = 8, mask = {written} }}")
    assert spec.model.groups[0].mask == tree


@pytest.mark.parametrize("heads", [8, 12])
def test_alibi_has_the_slopes_of_bloom(heads, tmp_path):
    torch = pytest.importorskip("torch")
    bloom = pytest.importorskip("transformers.models.bloom.modeling_bloom")
    text = f"""
    import std.masks
    attention a {{ heads = {heads}, head_dim = 8, mask = causal, bias = alibi({heads}) }}
    fn block(x, layer) {{
      let h = linear(x, "up", {8 * heads})
      linear(attend(layer, h, h, h), "down", 32)
    }}
    model {{ decoder = forward, layers = [a] }}
    """
    bias = loaded(tmp_path, text).model.groups[0].bias
    expected = bloom.build_alibi_tensor(torch.ones(1, 2), heads, torch.float32)[:, 0, 1]
    assert bias.left.values == pytest.approx(expected.tolist(), rel=1e-5)
    assert bias.right == masks.Arithmetic("-", K, Q)


def test_group_defaults(tmp_path):
    (group,) = loaded(tmp_path).model.groups
    assert (group.kv_heads, group.scale) == (4, 8**-0.5)
    assert (group.softcap, group.rope, group.bias, group.scores) == (None,) * 4


def test_a_group_that_nothing_mentions_gets_a_warning(tmp_path, snapshot):
    (warning,) = loaded(tmp_path, "attention b { heads = 4, head_dim = 8, mask = true }").warnings
    snapshot(warning)


def test_a_layer_borrows_from_the_last_owner_in_its_group(tmp_path):
    text = """
    attention b { heads = 4, head_dim = 8, mask = k <= q }
    fn block(x, layer) = if layer.borrows then attend(layer, x) else attend(layer, x, x, x)
    model { decoder = forward, layers = [a, a, b, borrow(a), borrow(b), borrow(a)] }
    """
    layers = loaded(tmp_path, text).model.layers
    assert [layer.lender for layer in layers] == [None, None, None, 1, 2, 1]


def test_scopes_and_regions_follow_calls_and_then_end(tmp_path):
    text = """
    let shared = weight("shared", [32])
    fn project(x, name) = linear(x, name, 32)
    fn block(x, layer) = within ["layers", layer.index] {
      let h = within "inner" { in_f32 { project(x * shared, "wide") } }
      attend(layer, project(h, "narrow"), h, h)
    }
    model { decoder = within "top" { decoder(forward) }, layers = [a] }
    """
    model = loaded(tmp_path, text).model
    linears = [t for t in model.decoder.tensors if isinstance(t.op, Linear)]
    assert [(t.op.weight.name, t.path, t.in_f32) for t in linears] == [
        ("top.layers.0.inner.wide.weight", "top.layers.0.inner", True),
        ("top.layers.0.narrow.weight", "top.layers.0", False),
        ("top.embed.weight", "top", False),
    ]
    assert "shared" in [weight.name for weight in model.weights]


def test_a_program_holds_only_what_the_logits_need(tmp_path):
    text = """
    fn block(x, layer) {
      let spare = linear(x, "spare", 8)
      1 - attend(layer, with_media(x), x, x)
    }
    """
    model = loaded(tmp_path, text).model
    assert [weight.name for weight in model.weights] == ["embed.weight"]
    assert not any(isinstance(tensor.op, WithMedia) for tensor in model.decoder.tensors)
    difference = model.decoder.result.inputs[0]
    assert difference.op == Elementwise("-")
    assert [t.op for t in difference.inputs] == [Constant(1.0), Attend(model.layers[1])]


def test_a_weight_of_the_stdlib_knows_the_specs_line():
    weight = load(SPECS / "smollm2.kv", {}).model.weights[0]
    assert weight.span.source.name.startswith("std/")
    assert weight.origin.source.text[weight.origin.start :].startswith("llama(")


def test_shrinking_keeps_the_structure():
    full, small = (load(SPECS / "gemma4.kv", {}, shrink=shrink).model for shrink in (False, True))
    assert [group.head_dim for group in small.groups] == [16, 32]
    assert [len(group.rope.frequencies) for group in small.groups] == [8, 16]
    assert [w.name for w in small.weights] == [w.name for w in full.weights]
    assert sum(math.prod(weight.shape) for weight in small.weights) < 10_000_000


def test_shrinking_comes_before_defaults_and_cuts_a_listed_rotation(tmp_path):
    text = """
    attention a { heads = 1, head_dim = 128, mask = k <= q, rope = rotation(range(64)) }
    """
    (group,) = loaded(tmp_path, text, shrink=True).model.groups
    assert (group.scale, group.rope.frequencies) == (32**-0.5, tuple(range(16)))


@pytest.mark.parametrize("pin", ["1.30", '"1.30"', "1.30.0", "if true then 1.30 else 1.28"])
def test_a_pin_is_its_text(pin, tmp_path):
    target = loaded(tmp_path, f"target cpu {{ ort = {pin} }}").target
    assert str(target.ort).startswith("1.30")


def test_words_in_any_spelling(tmp_path):
    text = """
    let cuda = 3
    let chosen = "External"
    cache { form = chosen, needs = [Rewind] + (if true then [beams] else []), capacity = "8K" }
    target cpu {
      provider = CUDA, dtype = float16, ort = 1.32, quant = INT4
      quant_overrides = [["*.up.weight", int8], ["embed.*", none]]
    }
    target other { provider = cuda, dtype = "FP16", ort = 1.32 }
    """
    spec = loaded(tmp_path, text)
    assert (spec.cache.form, spec.cache.capacity) == ("external", 8192)
    assert spec.cache.needs == {"rewind", "beams"}
    assert spec.target.quant == "int4"
    assert spec.target.quant_overrides == (("*.up.weight", "int8"), ("embed.*", "none"))
    assert spec.target_names == ("cpu", "other")
    for target in (spec.target, loaded(tmp_path, text, target="other").target):
        assert (target.provider, target.dtype) == ("cuda", "f16")


def test_an_option_replaces_a_field_and_its_span(tmp_path):
    text = "cache { capacity = 64, form = internal }\ntarget cpu { ort = 1.28, dtype = f32 }"
    spec = loaded(tmp_path, text, capacity="1k", ort="1.30", provider="CUDA")
    assert (spec.cache.capacity, str(spec.target.ort), spec.target.provider) == (
        1024,
        "1.30",
        "cuda",
    )
    assert set(spec.spans) == {"form", "dtype"}


def test_a_pin_from_the_options_needs_no_target_block(tmp_path):
    spec = load(write(tmp_path, completed(without=["target cpu"])), {"ort": "1.28"})
    assert (spec.target.provider, spec.target.dtype, spec.target_names) == ("cpu", "f32", ())


def test_only_the_chosen_target_must_be_possible(tmp_path):
    text = "target cpu { ort = 1.32 }\ntarget ancient { ort = 1.2 }"
    assert loaded(tmp_path, text).target.name == "cpu"
    assert "1.2" in refusal(loaded, tmp_path, text, target="ancient")


def test_weights_are_relative_to_the_spec_unless_overridden(tmp_path):
    text = 'model { decoder = forward, layers = [a], weights = "org/name", revision = "abc" }'
    own = loaded(tmp_path, text).model.checkpoint
    other = loaded(tmp_path, text, weights=Path("elsewhere")).model.checkpoint
    assert (own.location, own.revision, own.base) == ("org/name", "abc", tmp_path)
    assert (other.location, other.revision, other.base) == ("elsewhere", None, Path.cwd())


FEATURES = """
feature nonpad = supports(nonpad)
feature fixed = supports(tensor_scatter) and nonpad
cache { form = if fixed then external else internal }
"""


@pytest.mark.parametrize(
    ("options", "form"),
    [
        ({}, "external"),
        ({"ort": "1.24"}, "internal"),
        ({"features": {"fixed": False}}, "internal"),
        ({"features": {"nonpad": False}}, "internal"),
        ({"features": {"nonpad": False, "fixed": True}}, "external"),
    ],
)
def test_features_follow_the_pin_unless_forced(options, form, tmp_path):
    spec = loaded(tmp_path, FEATURES, **options)
    assert (spec.cache.form, spec.features["fixed"]) == (form, form == "external")


@pytest.mark.parametrize(
    ("value", "allowed"),
    [
        ("false", True),
        ("not supports(attention)", True),
        ("(supports(nonpad) or supports(attention)) and false", True),
        ("not supports(nonpad) and false", True),
        ("supports(nonpad)", False),
        ("false and supports(nonpad)", False),
        ("supports(nonpad) or supports(tensor_scatter)", False),
        ("if supports(nonpad) then true else false", False),
        ("not not supports(nonpad)", False),
        ("through_a_name", False),
        ("through_a_call()", False),
    ],
)
def test_forcing_on_what_the_target_lacks(value, allowed, tmp_path):
    text = f"""
    let through_a_name = supports(nonpad)
    fn through_a_call() = supports(nonpad)
    feature earlier = through_a_name
    feature f = {value}
    """
    options = {"ort": "1.23", "features": {"f": True}}
    if allowed:
        assert loaded(tmp_path, text, **options).features["f"]
    else:
        assert "cannot be forced on" in refusal(loaded, tmp_path, text, **options)
