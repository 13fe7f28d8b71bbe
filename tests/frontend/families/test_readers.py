"""A family's own `init_` function: what it can say, and how that is written."""

import json

import pytest

import attnc
from attnc.frontend.families.reader import stdlib_families
from attnc.frontend.modules import read_files, stdlib_modules
from attnc.resources import SPECS
from tests.support.built import change_json, copy
from tests.support.tiny import tiny

HEAD = """kv 1
import std.config
import std.llama
import std.masks

fn mine(hidden, eps = 1e-5, gain = 2 * eps, options = none) = llama(100, hidden, 64, eps)
fn _hidden(hidden) = decoder(fn(tokens, layers) = tokens)
"""
GROUP = 'config.attention(name = "all", heads = 4, head_dim = 8, mask = causal)'


def spec_from(folder, result, config=(), head=HEAD, out="model.kv"):
    (folder / "config.json").write_text(json.dumps({"model_type": "my-type", **dict(config)}))
    (folder / "family.kv").write_text(f"{head}\nfn init_my_type(config) = {result}\n")
    return attnc.init(folder, folder / out, family=folder / "family.kv").read_text()


def model(decoder="mine(32)", layers=f"[{GROUP}]"):
    return f"record(decoder = {decoder}, layers = {layers})"


@pytest.mark.parametrize(
    ("call", "config", "written"),
    [
        ('mine(32, config.number("eps"))', {}, "mine(hidden = 32)"),
        ('mine(32, config.number("eps"))', {"eps": 1e-5}, "mine(hidden = 32)"),
        ('mine(32, config.number("eps"), 1)', {"eps": 0.5}, "mine(hidden = 32, eps = 0.5)"),
        ('mine(config.count("a", config.count("b")))', {"b": 16}, "mine(hidden = 16)"),
        ('mine(config.defaults(a = 8).count("a"))', {}, "mine(hidden = 8)"),
        ('mine(config.defaults(a = 8).count("a"))', {"a": 16}, "mine(hidden = 16)"),
        ("mine(32, gain = (-2) ** -1)", {}, "mine(hidden = 32, gain = (-2) ** -1)"),
        (
            'mine(32, options = record(f = gelu, at = config.counts("at")))',
            {"at": [0, 0]},
            "mine(hidden = 32, options = record(f = gelu, at = [0, 0]))",
        ),
        (
            'mine(32, options = config.choices("kinds", [["M", "m"], ["-", "f"]]))',
            {"kinds": "M-M-M-"},
            'mine(hidden = 32, options = cycle(["m", "f"], 6))',
        ),
    ],
)
def test_a_value_is_written_as_the_call_that_made_it(call, config, written, tmp_path):
    assert f"  decoder = {written}\n" in spec_from(tmp_path, model(call), config)


@pytest.mark.parametrize(
    "mask",
    [
        "causal and (window(4) or not first(2))",
        "causal and q - (k - 1) < 2 * (head + 3)",
        "k <= q and (q - k) % 4 == 0",
    ],
)
def test_a_mask_keeps_its_brackets(mask, tmp_path):
    layers = f"[{GROUP.replace('causal', mask)}]"
    assert f"  mask = {mask}\n" in spec_from(tmp_path, model(layers=layers))


def test_mistakes(tmp_path, snapshot):
    cases = [
        {"result": model('mine(config.count("width"))')},
        {"result": model('mine(32, if config.flag("big") then 1 else 2)')},
        {"result": model('mine(32, 2 * config.number("eps"))')},
        {"result": model("llama(100, 32, 64, activation = fn(x) = x)")},
        {"result": model(layers=f"[{GROUP.replace('all', 'causal')}]")},
        {"result": model(layers=f"[{GROUP.replace('heads', 'haeds')}]")},
        {"result": model("mien(32)")},
        {"result": "record(decoder = mine(32))"},
        {"result": "3"},
        {"result": model(), "config": {"model_type": "other"}},
        {"result": model(), "out": "elsewhere/model.kv"},
        {"result": "1", "head": "kv 1"},
    ]
    messages = []
    for case in cases:
        with pytest.raises(attnc.AttncError) as refusal:
            spec_from(tmp_path, **case)
        messages.append(str(refusal.value))
    snapshot("\n\n".join(messages))


def test_expert_and_quantisation_keys_belong_to_a_family_that_reads_them(tmp_path):
    config = {"num_experts": 8, "quantization_config": {"quant_method": "mxfp4"}}
    method = 'config.section("quantization_config").choice("quant_method", record(mxfp4 = 4))'
    call = f'mine(32, options = [config.count("num_experts"), {method}])'
    assert "options = [8, 4]" in spec_from(tmp_path, model(call), config)


def test_a_relative_calls_a_shipped_reader_and_compile_compares_with_it(tmp_path):
    checkpoint = copy(tiny("llama").folder, tmp_path, "checkpoint")
    change_json(checkpoint / "config.json", lambda config: config.update(model_type="cousin"))
    family = tmp_path / "cousin.kv"
    family.write_text(HEAD + "fn init_cousin(config) = init_llama(config)\n")
    spec = attnc.init(checkpoint, tmp_path / "model.kv", family=family)
    text = spec.read_text().replace("import std.llama", "import cousin\nimport std.llama")
    spec.write_text(text.replace("base = 1e4", "base = 1e5"))
    (warning,) = attnc.compile(spec, tmp_path / "out", no_weights=True).warnings
    assert "layer 0's `rope` differs" in warning.message


# As release 3780536 documents a family: no `reader:`, and checks as values.
STORED = """kv 1
import std.llama
import std.config

fn mine(hidden, gain = 1) = llama(100, hidden, 64, eps = gain * 1e-5)

fn init_my_type(config) {
  let config = config.defaults(num_hidden_layers = 2, num_attention_heads = 4, hidden_size = 32)
  let _ = [config.skip("style_*"), no_biases(config, ["mlp_bias"])]
  let _ = if contains(config.counts("odd"), 3) then config.refuse("odd", "not 3") else none
  let _ = config.choice("norm", record(rms = true), none)
  let reader = require(true, "never", 1 * config.number("gain"))
  let in = config.count("hidden_size")
  record(decoder = mine(in, reader), layers = uniform_layers(config, none))
}
"""


def test_a_family_file_from_before_the_reader_label_still_reads_configs(tmp_path):
    def read(out, **config):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": "my_type", **config}))
        return attnc.init(tmp_path, tmp_path / out, family=tmp_path / "family.kv").read_text()

    (tmp_path / "family.kv").write_text(STORED)
    assert "mine(hidden = 32, gain = 3)" in read("a.kv", gain=3, odd=[1], style_a=1, norm="rms")
    assert attnc.fmt(tmp_path / "family.kv", check=True) == []
    with pytest.raises(attnc.AttncError, match="not 3"):
        read("b.kv", gain=3, odd=[3])
    with pytest.raises(attnc.AttncError, match="`gain` is missing"):
        read("c.kv", odd=[])


@pytest.mark.parametrize(
    ("check", "config", "refusal"),
    [
        ('config.expect("a", 1, "only 1")', {"a": 1}, None),
        ('config.expect("a", 1, "only 1")', {"a": 2}, "`a` is 2: only 1"),
        ('if config.count("a") in [1, 2] then config.refuse("a", "no")', {"a": 3}, None),
        ('if config.count("a") in [1, 2] then config.refuse("a", "no")', {"a": 2}, "`a` is 2: no"),
        ('[config.expect(key, 0, "no") for key in ["a", "b"]]', {"b": 1}, "`b` is 1: no"),
        ('config.allow("a", ["x", "y"])', {"a": "y"}, None),
        ('config.allow("a", ["x", "y"])', {"a": "z"}, '`a` names "z"'),
        ('let a = mine(32, required(config.number("a")))', {}, "`a` is missing"),
        ('let a = mine(32, config.without_nulls().number("a"))', {"a": None}, None),
        ('config.count("a")', {"a": 1}, "this value is not used"),
    ],
)
def test_a_check_is_a_line_of_its_own(check, config, refusal, tmp_path):
    body = f"{{\n  {check}\n  {model()}\n}}"
    if refusal:
        with pytest.raises(attnc.AttncError, match=refusal):
            spec_from(tmp_path, body, config)
    else:
        assert "left out" not in spec_from(tmp_path, body, config)


def test_a_spec_sees_nothing_that_follows_the_reader_label(tmp_path):
    head = HEAD.replace("import std.config\n", "") + "reader:\nimport std.config\nlet later = 32\n"
    text = spec_from(tmp_path, model("mine(later)"), head=head)
    assert "std/config.kv" not in [file.name for file in read_files(tmp_path / "model.kv")]
    (tmp_path / "model.kv").write_text(text.replace("hidden = 32", "hidden = later"))
    with pytest.raises(attnc.AttncError, match="unknown name `later`"):
        attnc.explain(tmp_path / "model.kv")


def test_a_spec_parses_no_reader():
    files = read_files(SPECS / "gemma4.kv")
    assert not [name for file in files for name in file.definitions if name.startswith("init_")]
    assert "std/config.kv" not in [file.name for file in files]
    for path in set(stdlib_families().values()):
        assert "fn init_" not in path.read_text().split("\nreader:\n")[0], path.name


def test_each_model_type_has_one_reader():
    texts = (path.read_text() for path in stdlib_modules().values())
    assert sum(text.count("\nfn init_") for text in texts) == len(stdlib_families())
