"""Each config of tests/support/configs, from `attnc init` to stock genai, against transformers."""

import functools

import pytest

import attnc
from tests.support.families import SCENARIOS
from tests.support.parity import assert_parity
from tests.support.tiny import MORE_CONFIGS, tiny


@pytest.mark.matrix
@pytest.mark.parametrize("name", MORE_CONFIGS)
def test_family_matches_transformers(name, tmp_path):
    compiled = attnc.compile(tiny(name).spec, tmp_path / "out", capacity=64)
    assert compiled.warnings == ()
    logits = functools.cache(tiny(name).logits)
    assert_parity(compiled.folder, lambda ids: logits(tuple(ids)), only=SCENARIOS)
