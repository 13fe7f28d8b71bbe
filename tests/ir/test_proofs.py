import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from attnc import AttncError, explain
from attnc.frontend.load import load
from attnc.ir import proofs
from attnc.ir.picture import picture
from attnc.ir.proofs import analyse
from attnc.verification.numpy_masks import visible
from tests.support import masked
from tests.support.masked import BLOCK, HEADS

CAPACITY = 24
Q, K = np.indices((CAPACITY, CAPACITY))


def mask_of(folder, text):
    return load(masked.write(folder, text), {}).model.groups[0].mask


@settings(max_examples=150)
@given(ranges=st.sampled_from([1, 5, 256]), text=st.one_of(masked.predicates, masked.cacheable))
def test_each_proof_agrees_with_brute_force(tmp_path, monkeypatch, ranges, text):
    monkeypatch.setattr(proofs, "_QUERY_RANGES", ranges)
    mask = mask_of(tmp_path, text)
    apart = visible(mask, [0] * CAPACITY, HEADS)
    together = visible(mask, [BLOCK] * CAPACITY, HEADS)
    # With a prefix of no tokens, no pair is in a block of either kind.
    unblocked = visible(
        mask_of(tmp_path, text.replace("prefix(3)", "(k < 0)")), [0] * CAPACITY, HEADS
    )
    if (unblocked & (K > Q)).any():
        with pytest.raises(AttncError, match="looks ahead"):
            analyse(mask, HEADS, CAPACITY)
        return

    facts = analyse(mask, HEADS, CAPACITY)
    assert facts.causal == bool((apart == (K <= Q)).all() and (together == (K <= Q)).all())
    assert facts.looks_ahead == bool(((apart | together) & (K > Q)).any())
    if "prefix" not in text:
        assert facts.hides_all == (not (apart | together).any())
    assert facts.reach == max(np.where(apart, Q - K + 1, 1).max(), 1)
    if facts.sees_self:
        assert (apart & together & unblocked)[:, Q == K].all()
    elif "prefix" not in text:
        assert not (apart & together)[:, Q == K].all()
    assert facts.fills_reach == bool(
        facts.sees_self and apart[:, (K <= Q) & (facts.reach > Q - K)].all()
    )
    if not facts.causal:
        shown = facts.difference
        grid = together if shown.in_block else apart
        assert grid[shown.head or 0, shown.q, shown.k] == shown.visible != (shown.k <= shown.q)


@pytest.mark.parametrize(
    ("text", "causal", "reach"),
    [
        ("not (k > q)", True, 262144),
        ("k < q + 1", True, 262144),
        ("causal and window(262144)", True, 262144),
        ("causal and window(262143)", False, 262143),
        ("causal and chunked(8192)", False, 8192),
        ("causal and (window(1024) or first(4))", False, 262144),
        ("causal and window(1024) or same_block(image)", False, 1024),
    ],
)
def test_proofs_go_by_meaning_at_a_real_capacity(tmp_path, text, causal, reach):
    facts = analyse(mask_of(tmp_path, text), HEADS, 262144)
    assert (facts.causal, facts.reach) == (causal, reach)


def test_a_proof_that_runs_out_of_work_answers_no(tmp_path):
    # True everywhere, but only a search of every pair could show it.
    facts = analyse(mask_of(tmp_path, "causal and (k - k) % 7 == 0"), HEADS, 1 << 17)
    assert not facts.causal and facts.difference is None and not facts.fills_reach


@pytest.mark.parametrize(
    ("text", "kept", "window"),
    [
        ("causal and q - k < 128 * (head + 1)", 0, 8192),
        ("k + 128 * (head + 1) > q and not k > q", 0, 8192),
        ("causal and 2 * (q - k) < 256 * (64 - head)", 0, 8192),
        ("causal and (q - k < 128 * (head + 1) or first(4))", 4, 8192),
        ("causal and (head < 8 or window(512))", 0, 262144),
    ],
)
def test_a_window_for_each_of_many_heads_at_a_real_capacity(tmp_path, text, kept, window):
    facts = analyse(mask_of(tmp_path, text), 64, 262144)
    assert (facts.kept, facts.window, facts.sees_self) == (kept, window, True)
    assert not facts.causal and not facts.looks_ahead and facts.difference


def test_the_groups_of_a_spec_share_one_budget(tmp_path, monkeypatch):
    def counted(mask, rows):
        work.append(np.size(rows.k[0]))
        return truth(mask, rows)

    truth, work = proofs.truth, []
    monkeypatch.setattr(proofs, "truth", counted)
    monkeypatch.setattr(proofs, "_WORK", 10**6)
    groups = [
        f"attention g{i} {{ heads = 2, head_dim = 8, mask = causal and (k - k) % {i + 2} == 0 }}"
        for i in range(128)
    ]
    layers = ", ".join(f"g{i}" for i in range(128))
    model = f"model {{ decoder = llama(vocab = 8, hidden = 16, mlp = 8), layers = [{layers}] }}"
    spec = tmp_path / "many.kv"
    spec.write_text("\n".join(["kv 1", "import std.llama", "import std.masks", *groups, model]))
    assert len(explain(spec, ort="1.32").data["groups"]) == 128
    # Each of these masks has 11 nodes, and would use up a search's work by itself.
    assert 10**6 < 11 * sum(work) < 7 * 10**6


def test_pictures(tmp_path, snapshot):
    lines = []
    for text in ["causal and window(3)", "window(4) and (causal or same_block(image))"]:
        mask = mask_of(tmp_path, text)
        lines += [text, *picture(mask, analyse(mask, HEADS, 64).reach, 64)]
    snapshot("\n".join(lines))
