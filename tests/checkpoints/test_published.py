"""Whole models from quantised checkpoints, against transformers on the decoded floats."""

import functools
import json
import shutil
import tracemalloc

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

import attnc
from attnc.checkpoints import stacks, tensors
from attnc.checkpoints.datafile import write_data
from attnc.commands.adapters import adapted_plan
from attnc.emission.ops import weights
from attnc.locking.record import record
from attnc.lowering import long_prompts
from tests.support.adapters import tuned
from tests.support.built import change_json
from tests.support.kv import refusal, transcript
from tests.support.quantised import Awq, BlockFp8, CompressedTensors, Gptq, quantised
from tests.support.tiny import make, tiny

NVFP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
WRITERS = {
    "gptq": Gptq,
    "act-order": lambda: Gptq(symmetric=False, act_order=True),
    "gptq-8": lambda: Gptq(8, group=-1, symmetric=False),
    "short group": lambda: Gptq(group=64, act_order=True),
    "awq": Awq,
    "awq-8": lambda: Awq(8),
    "compressed": lambda: CompressedTensors(num_bits=4, group_size=16, symmetric=False),
    "w8a8": lambda: CompressedTensors("int-quantized", num_bits=8, strategy="channel"),
    "fp8": BlockFp8,
    "nvfp4": lambda: CompressedTensors("nvfp4-pack-quantized", **NVFP4),
}
IDS = list(range(20, 60))


def wide(*values):
    return pytest.param(*values, marks=pytest.mark.matrix)


@pytest.fixture
def exact_inputs(monkeypatch):
    """The kernel's rounding of its inputs to int8 would hide a small fault."""
    monkeypatch.setattr(weights, "INT8_ACTIVATIONS", 0)


@functools.cache
def pair(name, writer):
    """The quantised checkpoint, and its twin in floats."""
    return quantised(tiny(name), tiny(name).folder.with_name(writer), WRITERS[writer]())


def compiled(model, tmp_path, **options):
    return attnc.compile(model.spec, tmp_path / "out", capacity=64, **options)


def error_of(built, twin):
    """Relative, after a prompt and after one more token."""
    driver = attnc.Driver(built.folder, provider="cpu", threads=1)
    got = np.concatenate([driver.step([IDS[:-1]]), driver.step([IDS[-1:]])])
    want = twin.logits(IDS)[-2:]
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def stored(built, item):
    """A quantised item's numbers, from the data file, with their columns as the checkpoint's."""

    def blob(of):
        dtype = {"u8": "u1", "i32": "<i4", "f16": "<f2", "f32": "<f4"}[of.element]
        where = built.folder / "model.onnx.data", dtype, np.prod(of.shape)
        return np.fromfile(*where, offset=built._plan.storage.offsets[of.name]).reshape(of.shape)

    def numbers(packed):
        both = np.stack([packed & 15, packed >> 4], -1) if item.bits == 4 else packed
        return both.reshape(len(packed), -1).astype(np.float32)

    scales = blob(item.scales)
    zeros = numbers(blob(item.zeros))[:, : scales.shape[1]] if item.zeros else 2 ** (item.bits - 1)
    levels = numbers(blob(item.codes)).reshape(*scales.shape, -1) - np.float32(zeros)[..., None]
    values = (levels * scales[..., None]).reshape(len(scales), -1)[:, : item.columns]
    if not item.order:
        return values
    back = np.argsort(blob(item.order).reshape(-1, item.columns))
    return np.take_along_axis(values, back.repeat(len(values) // len(back), 0), 1)


@pytest.mark.parametrize(
    ("name", "writer"),
    [
        ("llama", "act-order"),
        ("gpt2", "awq"),
        ("mixtral", "short group"),
        *(wide("llama", writer) for writer in ("gptq", "gptq-8", "awq-8", "w8a8")),
        wide("qwen3_moe", "compressed"),
        wide("deepseek_v3", "awq"),
    ],
)
def test_integers_are_kept(tmp_path, monkeypatch, exact_inputs, name, writer):
    for module in (tensors, stacks):
        monkeypatch.setattr(module, "BLOCK_ELEMENTS", 500)
        monkeypatch.setattr(module, "STRIP", 3)
    model, twin = pair(name, writer)
    built = compiled(model, tmp_path)
    floats = tensors.open_checkpoint(twin.folder, built._plan.model)
    items = [item for item in built._plan.storage.items if hasattr(item, "codes")]
    assert len(items) >= 8 and "kept as they are" in str(built) and not built.warnings
    for item in items:
        want = np.concatenate([block for part in item.parts for block in floats.blocks(part)])
        assert np.array_equal(stored(built, item), want), item.codes.name
    assert error_of(built, twin) < 1e-4


@pytest.mark.parametrize(
    ("name", "writer"),
    [("qwen3_moe", "fp8"), ("llama", "nvfp4"), wide("gpt2", "fp8"), wide("llama", "act-order")],
)
def test_quant_none_decodes_exactly(tmp_path, name, writer):
    model, twin = pair(name, writer)
    built = compiled(model, tmp_path, quant="none")
    assert error_of(built, twin) < 1e-4 and "decoded exactly" in str(built)
    assert "times the checkpoint's" in built.warnings[0].message


@pytest.mark.parametrize("writer", ["fp8", "nvfp4"])
def test_init_asks_for_int8_where_no_kernel_reads_the_format(tmp_path, writer):
    model, twin = pair("llama", writer)
    built = compiled(model, tmp_path)
    assert "quant = int8" in model.spec.read_text() and "second time to 8 bits" in str(built)
    same = compiled(twin, tmp_path / "twin", quant="int8").folder / "model.onnx.data"
    assert (built.folder / same.name).read_bytes() == same.read_bytes()


@pytest.mark.parametrize(
    ("quant", "twice", "table"),
    [(None, False, False), ("int4", False, True), ("int4_small", True, True), ("int8", True, True)],
)
def test_floats_follow_the_target_and_another_quant_rounds_twice(tmp_path, quant, twice, table):
    built = compiled(pair("llama", "gptq")[0], tmp_path, quant=quant)
    assert any("rounded twice" in warning.message for warning in built.warnings) == twice
    assert hasattr(next(iter(built._plan.storage.tables.values())), "codes") == table
    assert bool(built._plan.model.kept) != twice


@pytest.mark.parametrize("writer", ["act-order", wide("short group"), wide("compressed")])
def test_a_long_prompt_takes_the_integer_product(tmp_path, monkeypatch, writer):
    monkeypatch.setattr(long_prompts, "SHORTEST", 24)
    model, twin = pair("llama", writer)
    built = compiled(model, tmp_path)
    assert built._plan.uses("long_prompts")
    assert error_of(built, twin) < 0.15  # as for any 4-bit build, since its rows become int8


@pytest.mark.parametrize(
    ("name", "writer", "adapter"),
    [("llama", "act-order", False), wide("llama", "awq", True), wide("mixtral", "gptq", False)],
)
def test_plans_follow_the_checkpoint_and_then_its_lock(tmp_path, name, writer, adapter):
    weights = shutil.copytree(pair(name, writer)[0].folder, tmp_path / "weights")
    own = tuned(name, tmp_path / "tuned").folder if adapter else weights
    spec = attnc.init(own, tmp_path / "model.kv", base=weights if adapter else None)
    built = attnc.compile(spec, tmp_path / "out")
    locked = attnc.lock(spec).read_text()
    [target] = json.loads(locked)["targets"].values()
    assert target["weight_bytes"] == (built.folder / "model.onnx.data").stat().st_size
    assert (target["quant"], target["graphs"]) == ("int4", record(built._plan)["graphs"])
    for _ in ("with the weights", "without"):
        assert attnc.explain(spec).data == built.explanation.data
        assert attnc.check(spec, locked=True).ok and attnc.lock(spec).read_text() == locked
        (weights / "model.safetensors").unlink(missing_ok=True)
    bare = attnc.compile(spec, tmp_path / "bare", no_weights=True)
    assert bare.explanation.data == built.explanation.data

    lock = spec.with_suffix(".kv.lock")
    lock.write_text(locked.replace('"bits": 4', '"bits": 5'))
    assert "that of floats" in attnc.check(spec).warnings[-1].message
    lock.write_text(locked)
    shutil.copytree(pair(name, "gptq-8")[0].folder, weights, dirs_exist_ok=True)
    assert "not quantised as the lock says" in attnc.check(spec, locked=True).cause


def stacked(model, folder, fused=True):
    """By compressed-tensors' own converter."""
    from compressed_tensors.entrypoints.convert.converters import MoEExpertPacker

    packer = MoEExpertPacker.from_pretrained(model.folder, fuse_gate_up=fused)
    return changed(model, folder, change=packer.process)


@pytest.mark.parametrize(
    ("name", "writer", "fused"),
    [
        ("qwen3_moe", "compressed", True),
        wide("qwen3_moe", "nvfp4", True),
        wide("qwen3_moe", "w8a8", False),
        wide("mixtral", "compressed", True),
    ],
)
def test_stacked_experts_give_the_same_weights(tmp_path, name, writer, fused):
    model = pair(name, writer)[0]
    folder = stacked(model, tmp_path / "stacked", fused)
    held = load_file(folder / "model.safetensors")
    assert any(t.ndim == 3 and not t.is_floating_point() for t in held.values())
    usual = compiled(model, tmp_path / "usual").folder / "model.onnx.data"
    built = compiled(model, tmp_path, weights=folder)
    assert (built.folder / usual.name).read_bytes() == usual.read_bytes()

    scales = next(n for n in held if ".experts." in n and n.endswith("weight_scale"))
    save_file(held | {scales: held[scales][1:].clone()}, folder / "model.safetensors")
    assert "no stack of" in refusal(compiled, model, tmp_path, weights=folder)


def test_an_override_decides_for_its_matrices(tmp_path):
    model, spec = pair("llama", "gptq")[0], tmp_path / "model.kv"
    rules = 'quant_overrides = [["*.o_proj.weight", none], ["*.down_proj.weight", int4]]'
    spec.write_text(model.spec.read_text().replace("dtype = f32", rules))
    kept = attnc.compile(spec, tmp_path / "out", weights=model.folder)._plan.model.kept
    assert {name.split(".")[-2][0] for name in kept} == set("qkvgud")


@pytest.mark.parametrize(
    ("writer", "fused"), [wide("gptq", True), ("awq", True), wide("act-order", False)]
)
def test_experts_for_cuda(tmp_path, exact_inputs, writer, fused):
    base = make("qwen3_moe", tmp_path / "base", moe_intermediate_size=64)
    model, twin = quantised(base, tmp_path, WRITERS[writer]())
    built = compiled(model, tmp_path, provider="cuda", dtype="f16")
    assert ("qmoe" in built._plan.relies_on) == fused
    assert error_of(built, twin) < 0.02


@pytest.mark.parametrize(("name", "writer"), [("mixtral", "short group"), wide("gpt2", "awq")])
def test_verify_compares_with_the_decoded_weights(tmp_path, exact_inputs, name, writer):
    checked = attnc.verify(pair(name, writer)[0].spec, capacity=128)
    assert checked.passed and checked.reference == "transformers", str(checked)
    assert "checkpoint's own" in str(checked)
    for outcome in checked.outcomes:
        assert outcome.tolerance <= 0.05 and outcome.error < 1e-4, str(checked)


@pytest.mark.matrix
@pytest.mark.parametrize("switchable", [False, True])
def test_an_adapter(tmp_path, exact_inputs, switchable):
    own = tuned("llama", tmp_path / "tuned").folder
    given = {"switchable_adapters": {"own": own}} if switchable else {"adapter": own}
    built = compiled(pair("llama", "act-order")[0], tmp_path, **given)
    assert any("q_proj" in name for name in built._plan.model.kept) == switchable
    assert attnc.verify(built.folder, tolerance=1e-6).passed


def changed(model, folder, config=None, change=dict):
    shutil.copytree(model.folder, folder, dirs_exist_ok=True)
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    key = "quantization_config"
    change_json(folder / "config.json", lambda c: c.update({key: c.get(key, {}) | (config or {})}))
    return folder


@pytest.mark.parametrize(
    ("name", "method"), [("llama", "bitsandbytes"), wide("llama", "gptq"), wide("gpt_oss", "mxfp4")]
)
def test_a_config_that_is_left_over_beside_floats(tmp_path, name, method):
    folder = changed(tiny(name), tmp_path / "floats", {"quant_method": method})
    spec = attnc.init(folder, tmp_path / "model.kv")
    assert "quant =" not in spec.read_text() and "mxfp4 =" not in spec.read_text()
    built = attnc.compile(spec, tmp_path / "out", capacity=64)
    assert not built.warnings and error_of(built, tiny(name)) < 1e-4
    assert method != "bitsandbytes" or attnc.verify(built.folder).passed


LAYER = "model.layers.0.mlp.down_proj."


def one(name, change):
    def apply(found):
        old = found.pop(LAYER + name, None)
        return found | ({LAYER + name: change(old).contiguous()} if change else {})

    return apply


def test_what_runtimes_of_the_format_add_is_left_out(tmp_path, exact_inputs):
    import torch

    model, twin = pair("llama", "gptq")
    extra = {f"{LAYER}bias": torch.zeros(64), f"{LAYER}input_scale": torch.ones(1)}
    extra["model.layers.0.self_attn.k_scale"] = torch.ones(1)
    folder = changed(model, tmp_path / "more", change=lambda found: found | extra)
    assert error_of(compiled(model, tmp_path, weights=folder), twin) < 1e-4


def test_a_damaged_or_inconsistent_checkpoint(tmp_path, snapshot):
    import torch

    cases = {
        "no scales": ("gptq", {}, one("scales", None)),
        "codes cut short": ("gptq", {}, one("qweight", lambda t: t[:, :-8])),
        "codes as floats": ("awq", {}, one("qweight", lambda t: t.float())),
        "scales that are NaN": ("awq", {}, one("scales", lambda t: t * torch.nan)),
        "another group size": ("gptq", {"group_size": 16}, dict),
        "other bits": ("gptq", {"bits": 8}, dict),
        "bits as text": ("gptq", {"bits": "4"}, dict),
        "the other convention": ("gptq", {"checkpoint_format": "gptq_v2"}, dict),
        "a zero point of 0": ("act-order", {}, one("qzeros", lambda t: t | -1)),
        "act-order without its groups": ("act-order", {}, one("g_idx", None)),
        "a group out of range": ("act-order", {}, one("g_idx", lambda t: t + 1)),
        "a bias that is not padding": ("gptq", {}, one("bias", lambda _: torch.ones(64))),
        "floats too": ("gptq", {}, one("weight", lambda _: torch.ones(64, 96))),
        "AWQ called GPTQ": ("awq", {"quant_method": "gptq"}, dict),
        "no zero points": ("compressed", {}, one("weight_zero_point", None)),
        "another shape": ("compressed", {}, one("weight_shape", lambda t: t * 2)),
        "FP8 without scales": ("fp8", {}, one("weight_scale_inv", None)),
        "other blocks": ("fp8", {"weight_block_size": [128, 128]}, dict),
        "no overall scale": ("nvfp4", {}, one("weight_global_scale", None)),
        "an overall scale of 0": ("nvfp4", {}, one("weight_global_scale", lambda t: t * 0)),
        "another scheme": ("nvfp4", {"quant_method": "bitsandbytes"}, dict),
    }
    told = []
    for case, (writer, config, change) in cases.items():
        folder = changed(pair("llama", writer)[0], tmp_path / "bad", config, change)
        text = refusal(attnc.compile, tiny("llama").spec, tmp_path / "out", weights=folder)
        told.append((case, text.splitlines()[0]))
        assert not (tmp_path / "out").exists(), case
    snapshot(transcript(told))


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": "hqq"}, "hqq"),
        ({"quant_method": "gptq", "bits": 3}, "GPTQ in 3 bits"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "`marlin` layout"),
        ({"quant_method": "awq", "version": "GEMV"}, "`gemv` layout"),
        ({"quant_method": "compressed-tensors", "format": "marlin-24"}, "`marlin-24`"),
        ({"quant_method": "compressed-tensors", "transform_config": {"config_groups": [1]}}, "tra"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "`W4A8_AWQ`"),
        ({"bits": 4}, "names no method"),
    ],
)
def test_init_refuses_another_scheme_by_name(tmp_path, config, named):
    folder = changed(tiny("llama"), tmp_path / "other", config)
    (folder / "model.safetensors").unlink()
    assert named in refusal(attnc.init, folder, tmp_path / "model.kv")
    attnc.init(folder, tmp_path / "model.kv", ignore_keys=["quantization_config"])


def test_gguf_is_refused_by_name(tmp_path):
    (tmp_path / "model-Q4_K_M.gguf").write_bytes(b"GGUF")
    for place in (tmp_path, tmp_path / "model-Q4_K_M.gguf"):
        assert "read GGUF" in refusal(attnc.init, place, tmp_path / "model.kv")
        assert "read GGUF" in refusal(compiled, tiny("llama"), tmp_path, weights=place)


@pytest.mark.parametrize("writer", ["awq", wide("act-order"), wide("fp8")])
def test_memory_does_not_follow_the_matrices(tmp_path, monkeypatch, writer):
    monkeypatch.setattr(tensors, "BLOCK_ELEMENTS", 1 << 13)
    sizes = {"hidden_size": 512, "intermediate_size": 4096, "num_hidden_layers": 1}
    base = make("llama", tmp_path / "base", **sizes)
    model, _ = quantised(base, tmp_path, WRITERS[writer](), r"up_proj\.weight")
    plan = adapted_plan(model.spec, {})
    opened = tensors.open_checkpoint(model.folder, plan.model)
    tracemalloc.start()
    try:
        write_data(tmp_path / "data", opened, plan.storage, lambda _: None)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 512 * 4096 * 2  # half of the matrix in floats
