"""The CUDA builds beside their targets. Host times are measured, and the rest is traced.

python -m tests.bench.cuda_targets [--only WORD...]

Run `.ci/releases` once first. No GPU and no weights are needed.
"""

import argparse
import functools
import tempfile

from attnc.columns import aligned
from tests.bench.cuda import builder_folder
from tests.bench.host import hollow
from tests.releases.installed import NEWEST, on_no_gpu
from tests.releases.tracing import Step, timing, trace, trace_genai
from tests.releases.tracing.records import GIB
from tests.support.ready import ready

_PAST, _ROOM = 4000, 8192


def host_time(name, through_genai, _):
    folders = hollow(name, "standard"), hollow(name, "contrib"), builder_folder(name)
    *ours, peer = on_no_gpu(NEWEST)(timing.race, folders, _PAST, _ROOM, through_genai)
    return [cost.seconds / peer.seconds for cost in ours]


def _for_each_build(figure):
    return lambda scratch: [figure(scratch, contrib=contrib) for contrib in (False, True)]


def _whole(traces):
    assert not any(traced.error for traced in traces), [*map(str, traces)]
    return traces[-1]


@_for_each_build
def captured_launches(scratch, **options):
    folder = ready("gemma4", scratch, capture=True, **options)
    return _whole(trace(folder, Step(8191, 1), capture=True)).launches


@_for_each_build
def hybrid_launches(scratch, **options):
    folder = ready("qwen3.5", scratch, text_only=True, **options)
    return _whole(trace(folder, Step(8191, 1))).launches


@_for_each_build
def memory(scratch, **options):
    folder = ready("gemma4", scratch, quant="int4", dtype="bf16", capacity=32768, **options)
    return _whole(trace_genai(folder, Step(0, 32000, room=32768), requests=3)).total / GIB


@_for_each_build
def turn(scratch, **options):
    folder = ready("gemma4", scratch, quant="int4", dtype="bf16", **options)
    return _whole(trace(folder, Step(_PAST, 20, room=_ROOM))).moved / GIB


@_for_each_build
def expert_weights(scratch, **options):
    return (
        _whole(trace(ready("gpt-oss", scratch, dtype="bf16", **options), Step(7, 1))).loaded / GIB
    )


# Each figure, and its targets for the standard build and for contrib.
FIGURES = {
    "12B, host time / builder's": (functools.partial(host_time, "gemma4", False), 1.05, 1.0),
    "12B, the same in genai": (functools.partial(host_time, "gemma4", True), None, None),
    "Llama, host time / builder's": (functools.partial(host_time, "llama3.2", False), 1.6, 1.0),
    "Llama, the same in genai": (functools.partial(host_time, "llama3.2", True), None, None),
    "12B, launches under capture": (captured_launches, 1900, 1750),
    "Qwen3.5-0.8B, launches": (hybrid_launches, None, 700),
    "12B int4, GiB after three prompts of 32,000": (memory, 17, 17),
    "12B int4, GiB that 20 tokens move": (turn, 8, 8),
    "gpt-oss-20b, GiB of weights": (expert_weights, None, 14),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", default=[""], help="words in the figures' names")
    words, rows = parser.parse_args().only, [["", "standard", "target", "contrib", "target"]]
    print(f"ORT {NEWEST} over a stand-in for an A100: 16 bits, batch 1.")
    for label, (figure, *targets) in FIGURES.items():
        if any(word in label for word in words):
            with tempfile.TemporaryDirectory() as scratch:
                pairs = zip(figure(scratch), targets, strict=True)
            rows.append(
                [label, *(f"{round(x, 2):g}" if x else "-" for pair in pairs for x in pair)]
            )
    print(aligned(rows))


if __name__ == "__main__":
    main()
