"""Graph capture with other features, on the traced CUDA provider."""

import pytest

import attnc
from tests.releases.installed import needs_tracer
from tests.releases.tracing import Step, trace
from tests.support.masked import write

pytestmark = needs_tracer
SINKS = ', sinks = weight("sinks", [4])'


@pytest.mark.parametrize(
    ("mask", "fields", "sinks", "options"),
    [
        ("causal", "", "", {"logits": "all"}),
        ("causal", "softcap = 2", SINKS, {}),
        ("causal and (window(13) or first(3))", "", SINKS, {"logits": "all"}),
        ("causal and chunked(16)", "bias = alibi(4)", "", {"cache_dtype": "int8"}),
    ],
)
def test_a_decode_step_is_captured(tmp_path, mask, fields, sinks, options):
    spec = write(tmp_path, mask, fields, "capacity = 64, needs = [graph_capture]", sinks=sinks)
    options = options | {"provider": "cuda", "dtype": "f16", "no_weights": True}
    folder = attnc.compile(spec, tmp_path / "out", **options).folder
    [traced] = trace(folder, Step(7, 1), capture=True)
    assert traced.error is None
