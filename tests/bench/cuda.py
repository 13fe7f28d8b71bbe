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
from attnc.tables import table
from tests.bench import peer
from tests.releases.installed import NEWEST
from tests.releases.tracing.figures import SUBJECTS, Figures, figures_of, ready
from tests.releases.tracing.records import GIB, MIB
from tests.support import tiny_tokenizer

_LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
}
_GEMMA = {
    "architectures": ["Gemma4UnifiedForConditionalGeneration"],
    "model_type": "gemma4_unified",
    "text_config": {
        "architectures": ["Gemma4UnifiedForCausalLM"],
        "model_type": "gemma4_unified_text",
        "vocab_size": 262144,
        "hidden_size": 3840,
        "intermediate_size": 15360,
        "num_hidden_layers": 48,
        "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 8,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 256,
        "num_global_key_value_heads": 1,
        "global_head_dim": 512,
        "attention_k_eq_v": True,
        "sliding_window": 1024,
        "final_logit_softcapping": 30.0,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": True,
    },
}
BUILDER_CONFIGS = {"llama3.2": _LLAMA, "gemma4": _GEMMA}


def builder_folder(name):
    """The builder's f16 CUDA export, made once. It takes text alone."""
    checkpoint, out = peer.CACHE / f"hollow-{name}", peer.CACHE / f"builder-cuda-{name}"
    if not out.exists():
        checkpoint.mkdir(parents=True, exist_ok=True)
        (checkpoint / "config.json").write_text(json.dumps(BUILDER_CONFIGS[name]))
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
    if builder and name in BUILDER_CONFIGS:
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
            print(f"\n{table([[f'{name}.kv', *columns], *rows])}", flush=True)


if __name__ == "__main__":
    main()
