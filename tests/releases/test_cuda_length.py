"""What the length that the graph keeps costs on the traced CUDA provider."""

import pytest

from tests.releases.installed import needs_tracer
from tests.releases.tracing import Step, trace, trace_genai
from tests.support.built import built

pytestmark = needs_tracer


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gemma3", {"dtype": "f16"}),
        ("gemma3", {"dtype": "bf16"}),
        ("llama", {"dtype": "f16", "without": ("top_branch",)}),
        ("lfm2", {"dtype": "f16"}),
    ],
)
def test_a_token_takes_three_launches_and_no_wait(name, options):
    own = options.get("without", ())
    kept, plain = (
        built(name, capacity=512, provider="cuda", **options | {"without": without})
        for without in (own, (*own, "length_check"))
    )
    for traced in trace(kept, Step(300, 1), Step(9, 5)):
        assert not traced.error and not traced.on_cpu, str(traced)
    ours, theirs = (trace_genai(folder, Step(0, 9), requests=1)[-1] for folder in (kept, plain))
    assert not ours.error, str(ours)
    assert (ours.launches - theirs.launches, ours.waits - theirs.waits) == (3, 0)
