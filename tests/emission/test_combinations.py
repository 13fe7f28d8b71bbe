"""Features that share a part of the graph or of the runtime, used together."""

import pytest

import attnc
from tests.support import hybrid
from tests.support.masked import Masked, text, write

KEPT = """
attention kept { heads = 2, kv_heads = 1, head_dim = 24, mask = k <= q and (q - k < 5 or k < 3) }
"""
SINKS = ', sinks = weight("sinks", [4])'


def with_media(folder, layers):
    spec = hybrid.spec_of(folder, layers, "import std.gemma4\n")
    table = 'lookup(tokens, weight("embed.weight", [64, 32]))'
    media = "media = gemma4_media(hidden = 32, image_token = 5, audio_token = 6),"
    source = spec.read_text().replace(table, f"with_media({table})")
    spec.write_text(source.replace("model {", "model { " + media))
    return spec


def limits_of(spec, **options):
    return " ".join(attnc.explain(spec, **options).data["limits"])


def test_a_ring_that_keeps_tokens_beside_one_that_does_not(tmp_path):
    spec = hybrid.spec_of(tmp_path, "[kept, near]", KEPT)
    assert [group["slots"] for group in attnc.explain(spec, capacity=384).data["groups"]] == [8, 8]
    result = attnc.verify(spec, shrink=True, capacity=384)
    assert result.passed, str(result)


def test_genai_cannot_rewind_the_growing_cache_of_a_model_with_media(tmp_path):
    spec, options = with_media(tmp_path, "[near]"), {"form": "internal", "capacity": 384}
    with pytest.raises(attnc.AttncError, match="cannot rewind a growing cache in a model with"):
        attnc.explain(spec, needs=["rewind"], **options)
    result = attnc.verify(spec, shrink=True, **options)
    assert result.passed, str(result)


def test_scores_of_plain_operators_count_against_a_32_bit_offset(tmp_path):
    """Four heads of 23,170 squared scores are the most that stay below 2**31."""
    spec = write(tmp_path, "causal", "softcap = 2", 'capacity = "64k"', sinks=SINKS, kv_heads=4)
    assert "one step is 23,170 tokens" in limits_of(spec, provider="cuda", dtype="f16")


def test_a_kernel_that_reads_every_slot_counts_them_all(tmp_path):
    model = Masked(tmp_path, "causal", "softcap = 2", 'capacity = "128k"', sinks=SINKS)
    driver = model.driver(provider="cuda", dtype="f16", without=["live_sinks"])
    with pytest.raises(attnc.AttncError, match="the_mask_of_this_step_is_too_large"):
        driver.step([text(4096)])
