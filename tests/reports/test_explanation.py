import json
import re

import pytest

import attnc
from attnc.resources import SPECS
from tests.support.built import command

GEMMA = SPECS / "gemma4.kv"


def test_the_decisions_come_first_and_the_switches_on_request():
    brief, full = (str(attnc.explain(GEMMA, target="cuda", verbose=v)) for v in (False, True))
    order = ["form:", "decode kernel:", "memory on the GPU", "what will not work", "known limits"]
    assert sorted(order, key=brief.index) == order
    assert "folded_heads" not in brief and "not internal" not in brief
    assert "on  folded_heads" in full and "not internal" in full


def test_it_opens_with_the_other_targets():
    second = str(attnc.explain(GEMMA, target="cuda")).splitlines()[1]
    assert second.startswith("  other targets, for `--target`: cpu, ") and " cuda," not in second


def test_it_leaves_out_what_any_model_has():
    plain, unusual = (attnc.explain(spec) for spec in (SPECS / "smollm2.kv", GEMMA))
    assert "mask of" not in str(plain) and "known limits" not in str(plain)
    assert "mask of local" in str(unusual) and "mask of global" not in str(unusual)
    assert plain.data["limits"] and "A block's tokens" in str(unusual)


@pytest.mark.parametrize("options", [{}, {"target": "cuda"}, {"target": "cuda", "form": "gqa"}])
def test_a_causal_window_is_not_said_to_be_something_else(options):
    text = str(attnc.explain(SPECS / "mistral.kv", verbose=True, **options))
    assert not re.search("not causal|bias", text)
    assert text.count("does not see key") <= 1


def test_the_memory_of_a_step(capsys):
    flags = "--target", "cuda", "--capacity", "32k", "--step", "8k"
    memory = json.loads(command(capsys, "explain", GEMMA, *flags, "--json")[1])["memory"]
    assert memory["host_weights"] == 262144 * 3840 * 2
    assert memory["caches"] == 2 * 2 * (40 * 8 * 1024 * 256 + 8 * 32768 * 512)
    total = (memory["weights"] + memory["caches"] + memory["reserved"]) / 2**30
    assert f"total: {total:.2f} GiB" in command(capsys, "explain", GEMMA, *flags)[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"step": 8}, "estimates a GPU's memory"),
        ({"step": "16k", "target": "cuda"}, "--capacity 16384"),
        ({"step": "256k", "target": "cuda", "capacity": "256k"}, "in several steps"),
        ({"step": 0, "target": "cuda"}, "step"),
    ],
)
def test_a_step_that_cannot_be_estimated(options, message):
    with pytest.raises(attnc.AttncError, match=message):
        attnc.explain(GEMMA, **options)


@pytest.mark.parametrize("spec", sorted(SPECS.glob("*.kv")), ids=lambda spec: spec.stem)
@pytest.mark.matrix
def test_every_ready_spec_has_an_estimate(spec):
    short, long = (attnc.explain(spec, target="cuda", step=n).data["memory"] for n in (1, 1000))
    assert 0 < short["peak"] < long["peak"]
