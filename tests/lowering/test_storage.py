import math
from dataclasses import replace

import pytest

from attnc.frontend.load import load
from attnc.ir.program import weights_of
from attnc.lowering.storage import Quantised
from attnc.lowering.storage_plan import Findings, plan_storage
from attnc.resources import SPECS


def storage_of(path, **options):
    spec = load(path, options)
    return plan_storage(spec.model, spec.target, fuse=True)


def bits(storage):
    return {
        part.weight.name: item.bits
        for item in storage.items
        if isinstance(item, Quantised)
        for part in item.parts
    }


@pytest.mark.parametrize("name", ["smollm2", "gpt2", "gemma4", "gemma4-e2b"])
def test_a_tied_table_is_stored_once(name):
    spec = load(SPECS / f"{name}.kv", {"quant": "none", "dtype": "f32"})
    unique = 4 * sum(math.prod(weight.shape) for weight in spec.model.weights)
    assert unique <= plan_storage(spec.model, spec.target, fuse=True).bytes < 1.001 * unique


def test_a_shared_matrix_is_not_fused(handmade):
    handmade.edit('linear(h, "v", 16, bias = true)', 'linear(x, "k", 16)')
    storage = storage_of(handmade.spec)
    assert not storage.fused
    assert [name for name in storage.offsets if "0.k" in name] == ["layers.0.k.weight"]


def kinds_of(storage):
    found = {}
    for item in storage.items:
        if isinstance(item, Quantised):
            kind = item.codes.name.split(".")[-2].replace("_proj", "")
            last = ".29." in item.codes.name
            found.setdefault((item.bits, item.block), set()).add("last " * last + kind)
    return found


def test_what_int4_gives_each_matrix():
    assert kinds_of(storage_of(SPECS / "smollm2.kv", quant="int4")) == {
        (4, 32): {"embed_tokens", "q", "o", "down", "last q"},
        (4, 64): {"gate+up"},
        (8, 64): {"k+v", "last k+v", "last o", "last gate+up"},
        (8, 128): {"last down"},
    }


def test_what_int4_small_gives_each_matrix():
    storage = storage_of(SPECS / "smollm2.kv", quant="int4_small")
    assert kinds_of(storage) == {
        (4, 32): {"embed_tokens", "q+k+v", "o", "gate+up", "down", "last q+k+v"},
        (8, 64): {"last o", "last gate+up"},
        (8, 128): {"last down"},
    }
    assert storage.items[0].residue is None
    assert not any(item.zeros for item in storage.items if isinstance(item, Quantised))


def mlp_of(storage, layer):
    """The bits and the block of a layer's MLP matrices, in order."""
    quantised = (item for item in storage.items if isinstance(item, Quantised))
    return [(i.bits, i.block) for i in quantised if f".{layer}.mlp." in i.codes.name]


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("qwen3", {"quant": "int4"}, [(4, 64), (4, 32)]),
        ("phi3", {"quant": "int4"}, [(4, 64), (4, 32)]),
        ("gpt2", {"quant": "int4"}, [(4, 64), (4, 32)]),
        ("qwen3", {"quant": "int4_small"}, [(4, 64), (4, 32)]),
        ("qwen3", {"quant": "int4", "provider": "cuda"}, [(4, 32)] * 3),
    ],
    ids=str,
)
def test_long_blocks_in_an_mlp(name, options, expected):
    assert mlp_of(storage_of(SPECS / f"{name}.kv", **options), 1) == expected


def test_a_convolution_ends_the_last_layer_as_attention_does():
    wide = [
        name
        for name, n in bits(storage_of(SPECS / "lfm2.kv", quant="int4_small")).items()
        if n == 8
    ]
    assert wide and all(".15." in name for name in wide)


def with_outliers(quant, strengths):
    spec = load(SPECS / "qwen3.kv", {"quant": quant})
    named = {weight.name: weight for weight in spec.model.weights}
    outliers = {named[f"model.layers.{i}.mlp.up_proj.weight"]: n for i, n in strengths.items()}
    return plan_storage(spec.model, spec.target, fuse=True, findings=Findings(outliers))


@pytest.mark.parametrize("quant", ["int4", "int4_small"])
def test_an_mlp_with_outliers_gets_8_bits(quant):
    storage = with_outliers(quant, {1: 11, 2: 13, 3: 80})
    found = [[bits for bits, _ in mlp_of(storage, layer)] for layer in (1, 2, 3)]
    assert found == [[4, 4], [4, 8], [8, 8]]


@pytest.mark.parametrize("quant", ["int4", "int8_fast"])
def test_the_worst_outliers_stay_off_the_integer_product(quant):
    storage = with_outliers(quant, {layer: 20 + layer for layer in range(27)})
    downs = [p.matrix for t, p in storage.products.items() if "down_proj" in t.op.weight.name]
    in_blocks = [isinstance(m, Quantised) and not m.row_scales for m in downs]
    assert in_blocks == [False] * 18 + [True] * 9 + [False]  # a twentieth of the weights


def test_int4_small_spends_its_budget_on_the_worst_outliers():
    storage = with_outliers("int4_small", {layer: 100 + layer for layer in range(28)})
    assert (mlp_of(storage, 0), mlp_of(storage, 26)) == ([(4, 64), (4, 32)], [(8, 128)] * 2)
    assert storage.bytes < 1.01 * 5 / 8 * 596e6


@pytest.mark.parametrize("name", ["smollm2", "gpt2", "qwen3", "gemma3", "phi3", "gemma4-e2b"])
def test_int4_small_is_no_larger_than_four_bits_and_an_f32_scale_for_32(name):
    weights = weights_of(load(SPECS / f"{name}.kv", {}).model.decoder.tensors)
    builder = sum(math.prod(w.shape) * (5 / 8 if len(w.shape) > 1 else 4) for w in weights)
    storage = storage_of(SPECS / f"{name}.kv", quant="int4_small")
    names = {weight.name for weight in weights}
    own = (i for i in storage.items if any(p.weight and p.weight.name in names for p in i.parts))
    assert sum(blob.bytes for item in own for blob in item.blobs) <= 1.0001 * builder
    assert 8 in bits(storage).values()


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("", "", (4, True)),
        ("quant = int4", "quant = int8", (8, False)),
        ("quant = int4", "quant = int4, provider = cuda, dtype = f16", (8, False)),
        ("quant = int4", 'quant = int4, quant_overrides = [["embed*", int8]]', (8, False)),
        ("quant = int4", 'quant = int4, quant_overrides = [["embed*", int4]]', (4, False)),
        ("16384", "16383", (8, False)),
        ('"embed", 16384', '"embed", 16384, bias = true', (8, False)),
        ("48", "96", (8, False)),
    ],
)
def test_which_heads_have_a_residue(handmade, old, new, expected):
    handmade.enlarge_vocabulary()
    handmade.edit('"1.32"', '"1.32", quant = int4')
    handmade.edit(old, new)
    head = storage_of(handmade.spec).items[0]
    assert (head.bits, head.residue is not None) == expected


def test_a_4_bit_table_has_an_even_number_of_blocks(handmade):
    handmade.edit("48", "96")
    handmade.edit('"1.32"', '"1.32", quant_overrides = [["embed.weight", int4]]')
    assert storage_of(handmade.spec).items[0].scales.shape == (64, 6)


def test_encoders_are_not_quantised():
    assert not [
        name for name in bits(storage_of(SPECS / "gemma4.kv", quant="int4")) if "vision" in name
    ]


def test_the_first_override_that_matches_decides(handmade):
    patterns = '[["layers.0.q.*", none], ["*.q.weight", int8], ["embed*", none]]'
    handmade.edit('"1.32"', f'"1.32", quant = int4, quant_overrides = {patterns}')
    storage = storage_of(handmade.spec)
    assert (bits(storage).get("layers.0.q.weight"), bits(storage)["layers.1.q.weight"]) == (None, 8)
    assert storage.relies_on == ("matmul_nbits",)


@pytest.mark.parametrize("pattern", ["embed.wieght", "q"])
def test_an_override_that_matches_nothing(handmade, refused, pattern):
    handmade.edit('"1.32"', f'"1.32", quant_overrides = [["{pattern}", int8]]')
    with refused():
        storage_of(handmade.spec)


def test_a_target_without_the_contrib_operators(handmade, refused):
    spec = load(handmade.spec, {"quant": "int8"})
    with refused():  # no target that resolves lacks them today
        plan_storage(spec.model, replace(spec.target, dtype="bf16"), fuse=True)
