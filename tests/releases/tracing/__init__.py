"""Whole steps of a model on the real CUDA provider, over a stand-in for the GPU.

Launches, grids, allocations, waits and errors are the provider's own. No kernel computes anything,
so there are no results and no times. The weights need not exist.
"""

import tempfile

import attnc
from tests.releases.installed import NEWEST, on_no_gpu
from tests.releases.tracing import decoder, generator
from tests.releases.tracing.records import Step


def trace(folder, *steps, pin=NEWEST, gpu="a100", capture=False, arena=False):
    """A `Trace` for each `Step` of a folder's decoder.

    They run in turn on one session, which has the folder's own options. With `arena`, the sizes
    are what ORT reserves, and not what is in use. Capture needs the arena.
    """
    return on_no_gpu(pin, gpu)(decoder.trace, folder, steps, capture, arena)


def trace_genai(folder, prompt, tokens=3, *, gpu="a100", image=0, requests=1, **search):
    """A `Trace` for the `Step` `prompt` in stock genai, and one for each token after it.

    They have events but no nodes, and include genai's own work and its other sessions. Their sizes
    are what the arenas reserve, with no `caches`. `image` is the patches of an image in the prompt.
    Each of the `requests` has a new generator on the same model.
    """
    return on_no_gpu(NEWEST, gpu)(
        generator.trace, folder, [prompt] * requests, tokens, image, search
    )


def assert_stays_on_the_gpu(spec, *, prompt=2048, reads=(), decode_waits=0, gpu="a100", **options):
    """Compile a spec for CUDA without weights, and trace a prompt, a second turn and a token.

    No step may fail or give the CPU more than shapes to compute. Gives the three traces.
    """
    options = {"provider": "cuda", "dtype": "f16", "ort": NEWEST, "capacity": 4 * prompt} | options
    sizes = (0, prompt), (prompt, prompt // 2), (2 * prompt - 1, 1)
    with tempfile.TemporaryDirectory() as scratch:
        folder = attnc.compile(spec, scratch, no_weights=True, **options).folder
        steps = [Step(*size, reads=tuple(reads)) for size in sizes]
        traces = trace(folder, *steps, pin=options["ort"], gpu=gpu)
    for traced in traces:
        assert not traced.error, str(traced)
        assert not traced.on_cpu, [f"{node.op} {node.name}" for node in traced.on_cpu]
    assert traces[-1].waits <= decode_waits, str(traces[-1])
    return traces
