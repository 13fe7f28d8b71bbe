"""Random models, builds and conversations, against a reference that has no cache.

A seed fixes a whole case. `ATTNC_SEEDS=100-600 pytest tests/differential` runs others.
"""

import math
import os
from dataclasses import replace
from random import Random

import numpy as np
import pytest

from attnc import AttncError, Driver, manifest
from attnc.backends.registry import HOST
from attnc.commands.compile import compile_plan
from attnc.frontend.load import load
from attnc.ir.experts import Experts
from attnc.ir.recurrent import Recur
from attnc.lowering.pipeline import NAMES, make_plan
from attnc.runtime.genai_session import GenaiSession
from attnc.verification.comparison import compare
from attnc.verification.shrink import with_random_checkpoint
from attnc.verification.tolerances import tolerance
from tests.differential.conversations import Conversation
from tests.differential.specs import random_spec
from tests.support.parity import numpy_reference
from tests.support.tiny import CONFIGS, MORE_CONFIGS, make

FAMILIES = CONFIGS | MORE_CONFIGS
# Of `verify`'s tolerance: one key too many in a window of 1,024 must show.
SHARE = {"f32": 0.2, "f16": 1.0}


def seeds(quick, more):
    if asked := os.environ.get("ATTNC_SEEDS"):
        first, _, last = asked.partition("-")
        return range(int(first), int(last or first) + 1)
    return [*range(quick), *(pytest.param(n, marks=pytest.mark.matrix) for n in range(quick, more))]


def random_options(random, room):
    return {
        "provider": random.choice(["cpu", "cuda"]),
        "dtype": random.choice(["f32", "f32", "f32", "f16"]),
        "ort": random.choice(["1.32"] * 6 + ["1.24", "1.25", "1.27", "1.28", "1.30"]),
        "form": random.choice(["auto"] * 5 + ["internal", "external", "maskless", "gqa"]),
        "contrib": random.choice([None, True]),
        "io": random.choice(["genai", "genai", "explicit"]),
        "logits": random.choice([None, None, "all"]),
        "without": random.sample(sorted(NAMES), random.choice([0, 0, 1, 3])),
        "capacity": random.choice([room, room + 3, 4 * room]),
    }


def _magnifies_rounding(op):
    """16 bits can swap two experts, and take transformers' own random delta net past the bound."""
    return isinstance(op, Experts) or (isinstance(op, Recur) and op.delta)


def planned(random, spec, room, change=lambda model: model):
    """The first of some random builds that attnc does not refuse."""
    for _ in range(200):
        options = random_options(random, room)
        try:
            loaded = load(spec, options)
            if any(_magnifies_rounding(tensor.op) for tensor in loaded.model.decoder.tensors):
                options["dtype"] = "f32"
                loaded = load(spec, options)
            if HOST.gaps_in(make_plan(loaded, options).relies_on):
                continue  # only CUDA has those kernels
        except AttncError as error:
            refusal = error
        else:
            return make_plan(replace(loaded, model=change(loaded.model)), options), options
    raise refusal


def worst_share(random, plan, folder, reference, edges, room):
    """The largest error as a share of what is allowed, and what was done."""
    described = manifest.read(compile_plan(plan, folder, no_weights=False).folder)
    contract, batch = described["contract"], random.choice([1, 1, 2, 3])
    if any(g.form == "gqa" and g.update == "ring" for g in plan.groups) and (
        not plan.target.supports("gqa_padded_steps")
    ):
        batch = 1  # the model's limits say that a padded batch is an error
    drivable = plan.io == "genai" and not any("genai" in w.message for w in plan.warnings)
    kind = GenaiSession if drivable and random.random() < 0.4 else Driver
    session = kind(folder, batch=batch, max_length=room, provider="cpu", threads=1)
    conversation = Conversation(random, described, edges, room)
    conversation.log.append(kind.__name__)
    try:
        conversation.play(session, batch_turns=kind is Driver and contract["batch_turns"])
    except AttncError as refusal:
        return math.inf, [*conversation.log, str(refusal)]
    [found] = compare({"": conversation.traces}, reference).values()
    allowed = SHARE[contract["dtype"]] * tolerance(found, contract["dtype"], "none")
    return found.error / allowed, conversation.log


def room_for(random, edges):
    return max(random.choice([300, 700]), 5 * max(edges, default=0) // 2 + random.randint(0, 9))


def random_case(seed, folder, edit=lambda text: text, **choices):
    """`edit` changes the spec that is compiled, and not the reference's."""
    random = Random(seed)
    text, edges = random_spec(random, **choices)
    room, spec, right = room_for(random, edges), folder / "spec.kv", folder / "right.kv"
    spec.write_text(edit(text))
    right.write_text(text)

    def with_weights(model, name="weights"):
        return with_random_checkpoint(model, folder / name, on_grid=False)

    plan, options = planned(random, spec, room, with_weights)
    reference = numpy_reference(with_weights(load(right, options).model, "same"), folder / "same")
    share, log = worst_share(random, plan, folder / "out", reference, edges, room)
    return share, f"{text}\n{options}\n{log}"


@pytest.mark.parametrize("seed", seeds(16, 120))
def test_a_random_spec_agrees_with_numpy(seed, tmp_path):
    share, case = random_case(seed, tmp_path)
    assert share <= 1, case


def test_one_key_too_many_in_a_real_window_would_show(tmp_path):
    def wider(text):
        return text.replace("window(1024)", "window(1025)")

    share, case = random_case(0, tmp_path, wider, masks=["causal and window({w})"], windows=[1024])
    assert 1 < share < math.inf, case


@pytest.mark.parametrize("seed", seeds(4, 60))
def test_a_random_family_agrees_with_transformers(seed, tmp_path):
    random = Random(seed)
    name, window = random.choice(sorted(FAMILIES)), random.choice([64, 128, 200, 512])
    config = FAMILIES[name].get("text_config", FAMILIES[name])
    sizes = {key: window for key in ("sliding_window", "attention_chunk_size") if config.get(key)}
    room = room_for(random, sizes.values())
    limit = "n_positions" if "n_positions" in config else "max_position_embeddings"
    if "original_max_position_embeddings" in str(config):  # its RoPE is made for its own limit
        room, sizes = 60, {}
    else:
        room = 250 if config.get("alibi") else room  # beyond, transformers rounds it to bf16
        sizes[limit] = 4 * room
    model = make(name, tmp_path / name, seed=seed, **sizes)
    plan, options = planned(random, model.spec, room)
    edges = [group.facts.reach for group in plan.groups if group.facts.reach < room]

    # transformers takes RoPE's powers in f32, and a last bit of theirs shows at far positions.
    for own in (np.float32(g.rope.frequencies) for g in plan.model.groups if g.rope):
        for theirs in (x.numpy() for key, x in model.model.named_buffers() if "inv_freq" in key):
            if theirs.shape == own.shape and np.allclose(theirs, own, rtol=2.5e-7, atol=0):
                theirs[:] = own

    def reference(ids, _, at):
        return model.logits(ids)[at]

    share, log = worst_share(random, plan, tmp_path / "out", reference, edges, room)
    assert share <= 1, f"{name} {sizes}\n{options}\n{log}"
