import pytest

from attnc import AttncError
from attnc.runtime.sequences import Ring, Rules, SequenceState
from tests.support.kv import refusal, transcript

RING = Rules(vocab=100, max_length=100, rings=(Ring(slots=8, reach=4),))


def after(rules, *steps):
    sequences = SequenceState(rules, len(steps[0]))
    for step in steps:
        sequences.begin(max(map(len, sequences.checked(step))))
        sequences.finish(step)
    return sequences


def test_padding_counts_against_a_rewind():
    after(RING, [[1] * 6, [1] * 6]).rewind([6, 2])
    with pytest.raises(AttncError, match="row 1"):
        after(RING, [[1] * 20, [1] * 6]).rewind([20, 2])


def test_earlier_rewinds_count_until_the_row_is_emptied():
    sequences = after(RING, [[1] * 20])
    sequences.rewind(15)
    with pytest.raises(AttncError, match="wrapped"):
        sequences.rewind(14)
    sequences.rewind(0)
    sequences.begin(8)
    sequences.finish([[1] * 8])
    sequences.rewind(1)
    assert sequences.lengths == (1,)


def test_a_long_step_that_fails_half_way_spoils_a_ring_and_a_short_one_does_not(refused):
    sequences = after(RING, [[1] * 20])
    sequences.begin(5)
    assert sequences.checked([[2]]) == [[2]]
    sequences.begin(6)
    with refused():
        sequences.checked([[2]])


def test_blocks_stay_whole(snapshot):
    rules = Rules(vocab=100, max_length=100, blocks=(frozenset({7, 8}),), prefix=3)
    whole = [[1, 2, 3, 7, 8, 4]]
    lone = after(rules, whole, [[7]])
    snapshot(
        transcript(
            [
                ("short of the prefix", refusal(after, rules, [[1, 2]])),
                ("ends in a block", refusal(after, rules, [[1, 2, 3, 7]])),
                ("continues a block", refusal(lone.checked, [[8, 4]])),
                ("rewinds into the prefix", refusal(lone.rewind, 2)),
                ("rewinds into a block", refusal(lone.rewind, 4)),
            ]
        )
    )
    lone.rewind(5)
    lone.rewind(3)
    assert lone.tokens == [[1, 2, 3]]
