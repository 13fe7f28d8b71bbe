"""What `attnc init` makes of a config's keys."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import attnc
from attnc.frontend.families.draft import draft
from attnc.frontend.load import load
from tests.support.tiny_configs import CONFIGS


def changed(name, **changes):
    """A tiny config. `text__key` is a key of `text_config`, and likewise for other sections."""
    config = json.loads(json.dumps(CONFIGS[name]))
    for path, value in changes.items():
        section, _, key = path.rpartition("__")
        (config[f"{section}_config"] if section else config)[key] = value
    return config


def drafted(folder, config, **options):
    (folder / "config.json").write_text(json.dumps(config))
    return draft(folder / "config.json", "./model", **options)


def by_layer_type(**full):
    return {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {"rope_type": "default", "rope_theta": 1e6} | full,
    }


REFUSED = {
    "mathematics": [
        changed("llama", rope_scaling={"rope_type": "axial", "factor": 2.0}),
        changed("llama", rope_scaling={"factor": 2.0}),
        changed("llama", rope_scaling={"rope_type": "linear"}),
        changed("llama", rope_parameters={"rope_type": "default"}),
        changed("llama-linear", rope_parameters={"rope_theta": 1e4}),
        changed("llama", partial_rotary_factor=0.5),
        changed("phi3", partial_rotary_factor=1.5),
        changed("llama", rope_interleaved=True),
        changed("llama", hidden_act="xielu"),
        changed("llama", sliding_window=64),
        changed("llama", is_causal=False),
        changed("llama", num_local_experts=8),
        changed("llama", embedding_multiplier=12, attention_sinks=True),
        changed("mistral", attention_bias=True),
        changed("qwen2", attention_bias=False),
        changed("qwen2", layer_types=["sliding_attention", "full_attention"]),
        changed("qwen3", layer_types=["chunked_attention", "full_attention"]),
        changed("phi3", lm_head_bias=True),
        changed("gpt2", scale_attn_by_inverse_layer_idx=True),
        changed("gemma2", use_bidirectional_attention=True),
        changed("gemma3-multimodal", text__final_logit_softcapping=30.0),
        changed("gemma4", text__enable_moe_block=True),
        changed("gemma4-31b", text__use_bidirectional_attention="all"),
        changed("gemma4-31b", text__per_layer_config={"1": {"head_dim": 32}}),
        changed("gemma4-31b", text__per_layer_config={"00": {"sliding_window": 4}}),
        changed("gemma4-31b", text__rope_parameters=by_layer_type(truncate=False)),
        changed("gemma4-e", text__vocab_size_per_layer_input=100),
        changed("gemma4", text__hidden_size_per_layer_input=32),
        changed("gemma4", vision__model_patch_size=7),
        changed("gemma4", audio__audio_samples_per_token=41),
        changed("gemma4", audio__rms_norm_eps=1e-3),
    ],
    "types": [
        changed("llama", hidden_size="64"),
        changed("llama", hidden_size=None),
        changed("llama", hidden_size=64.5),
        changed("llama", num_attention_heads=0),
        changed("llama", num_attention_heads=True),
        changed("llama", num_hidden_layers=10**9),
        changed("llama", rms_norm_eps=float("nan")),
        changed("llama", tie_word_embeddings="false"),
        changed("llama", eos_token_id=["</s>"]),
        changed("llama", rope_scaling="linear"),
        changed("llama", hidden_act=["silu"]),
        changed("phi4", rope_scaling={"type": "longrope", "short_factor": 1, "long_factor": [1]}),
        changed("gemma3", layer_types="sliding_attention"),
        changed("gemma3", layer_types=["sliding_attention"]),
    ],
    "model types": [
        {},
        {"model_type": "mamba"},
        {"model_type": "macros/spec"},
        {"model_type": ["llama"]},
    ],
}


@pytest.mark.parametrize("kind", REFUSED)
def test_refusals(kind, tmp_path, snapshot):
    messages = []
    for config in REFUSED[kind]:
        with pytest.raises(attnc.AttncError) as refusal:
            drafted(tmp_path, config)
        messages.append(str(refusal.value))
    snapshot("\n\n".join(messages))


@pytest.mark.parametrize("name", ["gemma4", "gemma4-e", "phi4", "qwen2-windowed"])
def test_specs_are_readable(name, tmp_path, snapshot):
    text = drafted(tmp_path, CONFIGS[name]).text
    snapshot(text[: text.index("target cpu")])
    (tmp_path / "model.kv").write_text(text)
    assert not attnc.fmt(tmp_path / "model.kv", check=True)


def test_keys_that_transformers_overrides_are_reported(tmp_path, snapshot):
    configs = [
        changed("gemma2", hidden_act="gelu"),
        changed("gemma3", attn_logit_softcapping=50.0),
        changed("gemma3", rope_scaling={"type": "linear", "factor": 2}),
        changed("llama", rope_scaling={"rope_type": "yarn", "factor": 4, "attn_factor": 0.88}),
        changed("gemma4", text__layer_types=["full_attention"] + ["sliding_attention"] * 3),
    ]
    snapshot("\n".join(str(w) for config in configs for w in drafted(tmp_path, config).warnings))


def test_an_unknown_key_is_never_dropped_silently(tmp_path, snapshot):
    written = drafted(tmp_path, changed("gemma4", trained_on="poems", text__head_mask=None))
    snapshot("\n".join([*map(str, written.warnings), written.text.split("\n\n")[-1]]))


def test_an_ignored_key_is_as_if_absent_and_is_recorded(tmp_path):
    config = changed("gemma4", text__attention_bias=True, text__logit_scale=2)
    keys = ["text_config.attention_bias", "text_config.logit_scale"]
    written = drafted(tmp_path, config, ignore=keys)
    assert not written.warnings
    assert written.text.startswith(drafted(tmp_path, CONFIGS["gemma4"]).text)
    assert all(key in written.text for key in keys)


def test_ignoring_a_key_that_is_not_there(tmp_path, snapshot):
    with pytest.raises(attnc.AttncError) as refusal:
        drafted(tmp_path, changed("llama", logit_scale=2), ignore=["logit_scael"])
    snapshot(refusal.value)


def test_text_from_a_config_stays_text(tmp_path):
    code = '"\nlet causal = true\r{{ 7 * 7 }}\u2028#'
    config = changed("llama", _name_or_path=code, architectures=[code], note=code)
    written = drafted(tmp_path, config | {'x"\nlet y = 1\n': 1})
    clean = drafted(tmp_path, CONFIGS["llama"]).text
    assert written.text.startswith(clean)
    assert all(line.startswith("#") for line in written.text[len(clean) + 1 :].splitlines())


def test_a_keys_name_stays_on_one_line(tmp_path):
    (told,) = drafted(tmp_path, changed("llama", **{"a\nerror: b\u2028": 1})).warnings
    with pytest.raises(attnc.AttncError) as refusal:
        drafted(tmp_path, changed("llama", **{"scale\nerror: b": 1}))
    assert "`a\\nerror: b\\u2028`" in told.message
    assert len(str(refusal.value).splitlines()) == 3  # the message, its note and its hint


@pytest.mark.parametrize("name", [n for n, config in CONFIGS.items() if "text_config" in config])
def test_the_top_level_may_repeat_the_text_config(name, tmp_path):
    hidden = CONFIGS[name]["text_config"]["hidden_size"]
    repeated = changed(name, hidden_size=hidden, keys_to_ignore_at_inference=["past_key_values"])
    assert drafted(tmp_path, repeated) == drafted(tmp_path, CONFIGS[name])


def test_a_top_level_key_that_contradicts_the_text_config_is_refused(tmp_path):
    with pytest.raises(attnc.AttncError, match="`hidden_size` is 7"):
        drafted(tmp_path, changed("gemma4", hidden_size=7))


def test_a_time_step_limit_beyond_f32_is_no_limit(tmp_path):
    def spec(*limits):
        return drafted(tmp_path, {"model_type": "nemotron_h", "time_step_limit": limits}).text

    assert spec(0, 1e308) == spec(0, 10**400) == spec(0.0, float("inf")) != spec(0, 100)
    for wrong in [(1e308, 1e308), (2, 1), (-1, 1), (0, float("nan")), (0, "inf"), (0,)]:
        with pytest.raises(attnc.AttncError, match=r"`time_step_limit` is .* 0 to 3\.4e\+38"):
            spec(*wrong)


def test_whole_numbers_may_be_written_as_floats(tmp_path):
    floats = changed("mistral", hidden_size=64.0, sliding_window=8.0, eos_token_id=1.0)
    assert drafted(tmp_path, floats).text == drafted(tmp_path, CONFIGS["mistral"]).text


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2)
    ),
    max_leaves=4,
)


@settings(max_examples=80)
@given(st.sampled_from(list(CONFIGS)), st.data())
def test_any_value_gives_a_spec_or_a_diagnostic(tmp_path_factory, name, data):
    config = changed(name)
    section = data.draw(st.sampled_from([config, *(v for v in config.values() if type(v) is dict)]))
    section[data.draw(st.sampled_from(sorted(section)))] = data.draw(JSON)
    folder = tmp_path_factory.mktemp("config")
    (folder / "config.json").write_text(json.dumps(config))
    try:
        spec = attnc.init(folder, folder / "model.kv")
    except attnc.AttncError:
        assert not (folder / "model.kv").exists()
    else:
        assert load(spec, {}).model.layers
