"""What a step asks of a GPU, for attnc and for genai's model builder. Traced, and not timed.

python -m tests.bench.cuda [--models NAME...] [--no-builder]

Run `.ci/releases` once first. No GPU and no weights are needed.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from attnc import AttncError
from attnc.columns import aligned
from tests.bench import peer
from tests.bench.gpu import builder_graph
from tests.releases.installed import NEWEST
from tests.releases.tracing.figures import SUBJECTS, Figures, figures_of, ready
from tests.releases.tracing.records import GIB, MIB
from tests.support import tiny_tokenizer


def builder_folder(name, layers=None):
    """The builder's f16 CUDA export, made once. It takes text alone."""
    label = f"{name}-{layers}" if layers else name
    checkpoint, out = peer.CACHE / f"hollow-{label}", peer.CACHE / f"builder-cuda-{label}"
    if not out.exists():
        checkpoint.mkdir(parents=True, exist_ok=True)
        (checkpoint / "config.json").write_text(json.dumps(builder_graph.config_of(name, layers)))
        tiny_tokenizer.write(checkpoint, 512)
    script = sys.executable, "-P", str(Path(__file__).with_name("hollow_builder.py"))
    command = [
        *(*script, peer.libraries(), "-i", checkpoint),
        *("-c", peer.CACHE / "builder-scratch", "-p", "fp16", "-e", "cuda"),
        *("--extra_options", "hf_token=false", "prune_lm_head=true"),
    ]
    return peer.made_once(out, lambda staged: peer.run([*command, "-o", staged]))


def _shown(figures: Figures):
    def cell(traced, figure):
        return "-" if traced is None else "fails" if traced.error else str(figure(traced) or 0)

    def peak(traced):
        return f"{traced.peak / GIB:.2f}"

    token, arithmetic = figures.token, figures.arithmetic
    return {
        "launches for a token at 8k": cell(token, lambda t: t.launches),
        "the same, built for capture": cell(figures.captured, lambda t: t.launches),
        "MiB that it moves, weights aside": cell(token, lambda t: round(t.moved / MIB)),
        "waits before its end": cell(token, lambda t: t.waits),
        "smallest fused grid, long keys": cell(token, lambda t: t.smallest_grid() or "none"),
        "windowed prefill / window": "-" if arithmetic is None else f"{arithmetic:.2f}",
        "peak GiB, 32,768 tokens": cell(figures.long, peak),
        "peak GiB, 2,048 with room for 128k": cell(figures.roomy, peak),
        "GiB loaded by the decoder": cell(token, lambda t: f"{t.loaded / GIB:.2f}"),
    }


def _columns(name, scratch, builder):
    for label, contrib in ("standard", False), ("--contrib", True):
        try:
            folders = [ready(name, scratch, capture=c, contrib=contrib) for c in (False, True)]
        except AttncError as refusal:
            print(f"{name}, {label}: {refusal.diagnostics[0].message}", file=sys.stderr)
            continue
        yield label, _shown(figures_of(SUBJECTS[name], *folders))
    if builder and name in builder_graph.NAMES:
        folder = builder_folder(name)
        yield "builder", _shown(figures_of(SUBJECTS[name], folder, folder))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=SUBJECTS, default=SUBJECTS)
    parser.add_argument("--no-builder", action="store_true")
    given = parser.parse_args()
    print(f"Traced on ORT {NEWEST} over a stand-in for an A100: f16, batch 1.")
    with tempfile.TemporaryDirectory() as scratch:
        for name in given.models:
            columns = dict(_columns(name, Path(scratch), not given.no_builder))
            labels = next(iter(columns.values()))
            rows = [[label, *(column[label] for column in columns.values())] for label in labels]
            print(f"\n{aligned([[f'{name}.kv', *columns], *rows])}", flush=True)


if __name__ == "__main__":
    main()
