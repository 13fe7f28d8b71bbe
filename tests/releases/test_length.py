"""The length that the graph keeps, in each real genai."""

import pytest

from attnc import manifest
from tests.releases.installed import GENAI, NEWEST, needs_releases, on_cpu
from tests.support import serving
from tests.support.built import built

pytestmark = needs_releases


@pytest.mark.parametrize("version", GENAI)
def test_each_genai_refuses_a_skipped_token_and_takes_a_second_turn(version):
    folder = built("llama", genai=version)
    assert "length_states" in manifest.read(folder)["contract"]
    assert "never_run" in on_cpu(NEWEST, version)(serving.second_turn, folder, False)
    assert on_cpu(NEWEST, version)(serving.second_turn, folder, True) is None
