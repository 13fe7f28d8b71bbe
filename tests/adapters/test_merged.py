"""An adapter that is merged into the weights, against PEFT's own unmerged model."""

import json
import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import attnc
from attnc import manifest
from attnc.checkpoints import shards
from attnc.checkpoints.merging import _exact
from attnc.checkpoints.peft import CONFIG, WEIGHTS
from tests.support import tiny_tokenizer
from tests.support.adapters import ATTENTION, tuned
from tests.support.built import change_json, command
from tests.support.tiny import tiny

BOTH_ENDS = ["embed_tokens", "lm_head"]
# The tiny model, how it is tuned, and whether its head is then tied.
CASES = {
    "every linear": ("qwen3", {"target_modules": "all-linear"}, None),
    "rsLoRA and patterns": (
        "llama",
        {
            "use_rslora": True,
            "rank_pattern": {"layers.1.self_attn.q_proj": 7, "q_proj": 2},
            "alpha_pattern": {r"^model\.layers\.0\..*v_proj": 11.5},
        },
        True,
    ),
    "transposed, with biases": ("gpt2", {"target_modules": "all-linear", "bias": "all"}, True),
    "renamed, with a tower": ("gemma3-multimodal", {}, True),
    "media": ("gemma4", {"target_modules": "all-linear"}, True),
    "latent attention": ("deepseek_v3", {"target_modules": ["kv_b_proj", "o_proj"]}, None),
    "recurrent layers": ("qwen3_5", {"target_modules": ["in_proj_qkv", "out_proj"]}, None),
    "beside experts": ("gpt_oss", {}, None),
    "saved norms": ("gemma2", {"modules_to_save": ["input_layernorm", "norm"]}, True),
    "grown": ("gemma2", {"vocab": 403}, True),
    "shrunk": ("llama-untied", {"vocab": 380}, False),
    "grown, with both ends saved": ("llama", {"vocab": 403, "modules_to_save": BOTH_ENDS}, False),
    "grown, with the table saved": (
        "llama",
        {"vocab": 403, "modules_to_save": ["embed_tokens"]},
        False,
    ),
    "grown, with LoRA on the head": ("llama", {"vocab": 403, "target_modules": ["lm_head"]}, False),
    "the table saved": ("llama", {"modules_to_save": ["embed_tokens"]}, False),
    "the head saved": ("llama", {"modules_to_save": ["lm_head"]}, False),
    "LoRA on a scaled table": ("gemma2", {"target_modules": ["embed_tokens", *ATTENTION]}, False),
    "a saved tie": (
        "llama",
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        True,
    ),
    "a tied LoRA": (
        "llama",
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        True,
    ),
}


def compiled(name, tmp_path, adapter, **options):
    return attnc.compile(tiny(name).spec, tmp_path / "out", adapter=adapter, capacity=64, **options)


def last_logits(folder, ids):
    return attnc.Driver(folder, threads=1).step([ids])[0]


@pytest.fixture
def adapter(tmp_path):
    return tuned("llama", tmp_path / "tuned")


@pytest.mark.parametrize("case", CASES)
def test_it_computes_what_peft_does(tmp_path, monkeypatch, case):
    monkeypatch.setattr(shards, "BLOCK_ELEMENTS", 3000)
    name, config, tied = CASES[case]
    own = tuned(name, tmp_path / "tuned", **config)
    built = compiled(name, tmp_path, own.folder)
    ids = [token % 380 for token in tiny(name).tokens(12) if token % 380 > 20]
    assert np.abs(own.logits(ids)[-1, :380] - tiny(name).logits(ids)[-1, :380]).max() > 0.02 or (
        config.keys() == {"vocab"}
    )
    ids += [config["vocab"] - 1] if "vocab" in config else []
    np.testing.assert_allclose(last_logits(built.folder, ids), own.logits(ids)[-1], atol=1e-3)
    if tied is not None:
        stored = [name for name in built._plan.storage.offsets if "lm_head" in name]
        assert (not stored) == tied


def test_it_is_merged_before_it_is_quantised(tmp_path):
    own, ids = tuned("llama", tmp_path / "tuned", target_modules="all-linear"), [*range(20, 40)]
    found = last_logits(compiled("llama", tmp_path, own.folder, quant="int8").folder, ids)
    tuned_error = np.abs(found - own.logits(ids)[-1]).max()
    assert tuned_error < np.abs(found - tiny("llama").logits(ids)[-1]).max() / 5


def test_the_order_of_a_sum_cannot_change_the_merged_weights():
    random = np.random.default_rng(0)
    left, right = (random.standard_normal((40, 300)) * random.lognormal(0, 3, 300) for _ in "ab")
    assert not np.array_equal(left @ right.T, left[:, ::-1].copy() @ right[:, ::-1].copy().T)
    a, b = _exact(left), _exact(right)
    assert np.array_equal(a @ b.T, a[:, ::-1].copy() @ b[:, ::-1].copy().T)
    assert (np.abs(a - left).max(1) < 1e-6 * np.abs(left).max(1)).all()


def test_16_bit_factors(tmp_path, adapter):
    tensors = load_file(adapter.folder / WEIGHTS)
    save_file(
        {n: t.astype(ml_dtypes.bfloat16) for n, t in tensors.items()}, adapter.folder / WEIGHTS
    )
    ids = [*range(20, 40)]
    found = last_logits(compiled("llama", tmp_path, adapter.folder).folder, ids)
    np.testing.assert_allclose(found, adapter.logits(ids)[-1], atol=0.02)


def test_the_data_file_follows_the_adapter(tmp_path, adapter):
    def rewritten(folder):
        return "model.onnx.data" in compiled("llama", tmp_path, folder).written

    assert rewritten(None) and rewritten(adapter.folder) and not rewritten(adapter.folder)
    change_json(adapter.folder / CONFIG, lambda config: config.update(lora_alpha=7))
    assert rewritten(adapter.folder) and rewritten(None)


def test_the_adapters_tokenizer_and_stop_token_replace_the_bases(tmp_path):
    own = tuned("llama", tmp_path / "tuned", vocab=403)
    tiny_tokenizer.write(own.folder, 402)
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    added = {"id": 402, "content": "<eot2>", "special": True, **flags}
    change_json(own.folder / "tokenizer.json", lambda data: data["added_tokens"].append(added))
    change_json(own.folder / "tokenizer_config.json", lambda data: data.update(eos_token="<eot2>"))
    folder = compiled("llama", tmp_path, own.folder).folder
    assert "<eot2>" in (folder / "tokenizer.json").read_text()
    model = json.loads((folder / "genai_config.json").read_text())["model"]
    assert (model["vocab_size"], set(model["eos_token_id"])) == (403, {tiny_tokenizer.STOP, 402})
    assert json.loads((folder / "config.json").read_text())["vocab_size"] == 403
    assert attnc.verify(folder).passed


def test_a_damaged_file_of_the_adapter_is_named(tmp_path, adapter):
    (adapter.folder / "generation_config.json").write_text("{")
    with pytest.raises(attnc.AttncError, match=str(adapter.folder / "generation_config.json")):
        compiled("llama", tmp_path, adapter.folder)


def test_the_spec_may_state_the_new_vocabulary(tmp_path):
    own, base = tuned("llama", tmp_path / "tuned", vocab=403), tiny("llama")
    spec = tmp_path / "model.kv"
    text = base.spec.read_text().replace(f"vocab = {base.vocab}", "vocab = 403")
    spec.write_text(text.replace("model {", 'model {\n  adapter = "./tuned"'))
    folder = attnc.compile(spec, tmp_path / "out", weights=base.folder, capacity=64).folder
    np.testing.assert_allclose(last_logits(folder, [402, 30]), own.logits([402, 30])[-1], atol=1e-3)


def test_init_finds_the_base_and_verify_asks_peft(tmp_path, adapter, capsys):
    spec, out = attnc.init(adapter.folder, tmp_path / "tuned.kv"), tmp_path / "out"
    assert 'adapter = "./tuned"' in spec.read_text()
    assert command(capsys, "compile", spec, "-o", out, "--capacity", 64)[0] == 0
    assert str(tmp_path) not in (out / manifest.FILE).read_text()
    checked = attnc.verify(out)
    assert checked.passed and "PEFT" in str(checked)
    assert attnc.verify(out, reference="numpy").passed

    other = tuned("llama", tmp_path / "other", seed=1)
    assert not attnc.verify(out, adapter=other.folder).passed


def test_init_with_a_base_that_is_elsewhere(tmp_path, adapter, refused):
    moved = {"base_model_name_or_path": "/gone/with/the/cluster"}
    change_json(adapter.folder / CONFIG, lambda config: config.update(moved))
    with pytest.raises(attnc.AttncError, match=r"(?s)/gone/with/the/cluster.*--base"):
        attnc.init(adapter.folder, tmp_path / "tuned.kv")
    shutil.copytree(tiny("llama").folder, tmp_path / "base")
    spec = attnc.init(adapter.folder, tmp_path / "tuned.kv", base=tmp_path / "base")
    assert 'weights = "./base"' in spec.read_text()


def test_a_lock_notices_another_adapter(tmp_path):
    spec = tmp_path / "model.kv"
    spec.write_text(tiny("llama").spec.read_text().replace("model {", 'model {\n  adapter = "./a"'))
    attnc.lock(spec)
    spec.write_text(spec.read_text().replace('"./a"', '"./b"'))
    assert "./b" in str(attnc.check(spec, locked=True))
