"""Each multimodal type in the release of genai that its row names, and in the one before."""

from concurrent.futures.process import BrokenProcessPool

import pytest

import attnc
from attnc.targets import table
from tests.releases.installed import GENAI, NEWEST, needs_releases, on_cpu
from tests.releases.towers import TYPES, works
from tests.support.towers import seeing

pytestmark = needs_releases


@pytest.mark.parametrize("capability", TYPES)
def test_a_type_starts_at_the_release_that_its_row_names(capability, tmp_path):
    checkpoint = seeing(TYPES[capability])
    without = ["ring", "length_check"]  # each would ask for a later release
    folder = attnc.compile(checkpoint.spec, tmp_path, capacity=1024, without=without).folder
    first = str(table.CAPABILITIES[capability].rows[0].since)

    def works_in(version):
        try:
            process = on_cpu.__wrapped__(NEWEST, version)  # an old release may crash
            return process(works, folder, checkpoint.spec, checkpoint.folder)
        except (attnc.AttncError, BrokenProcessPool):
            return False

    assert works_in(first)
    assert not works_in(GENAI[GENAI.index(first) - 1])
