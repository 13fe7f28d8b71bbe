"""The Engine and speculation in the oldest onnxruntime-genai that a build says it needs."""

import pytest

from attnc import manifest
from tests.releases.installed import NEWEST, needs_releases, on_cpu
from tests.releases.models import compiled
from tests.support import serving
from tests.support.tiny import tiny

pytestmark = needs_releases


@pytest.mark.parametrize("need", ["engine", "speculation"])
def test_a_serving_need_works_in_the_oldest_genai_that_it_allows(need):
    model, folder = tiny("llama"), compiled("llama", needs=(need,)).folder
    oldest = on_cpu(NEWEST, manifest.read(folder)["requires"]["genai"])
    prompts = [model.tokens(3) * 4, model.tokens(5, seed=1)]
    want = [model.greedy(prompt, 9) for prompt in prompts]
    if need == "engine":
        assert oldest(serving.batched, folder, prompts, [9, 9]) == want
    else:
        assert oldest(serving.solo, folder, prompts[0], 9, ngram_size=2)[0] == want[0]
