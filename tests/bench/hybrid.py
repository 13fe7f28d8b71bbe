"""Decode times of LFM2 and Qwen3.5 against the builder's: `python -m tests.bench.hybrid`.

The checkpoints have the smallest published shapes and random weights. Run it on a quiet machine.
"""

import argparse
import json
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import attnc
from attnc.columns import aligned
from attnc.frontend.load import load
from attnc.runtime.genai_session import GenaiSession
from tests.bench.models import write_random_weights
from tests.bench.peer import CACHE, builder_export, made_once
from tests.support import tiny_tokenizer
from tests.support.shapes import SMALLEST_HYBRIDS

_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "tie_word_embeddings": True}
_WITH_TOWER = {
    "model_type": "qwen3_5",
    "architectures": ["Qwen3_5ForConditionalGeneration"],
    "vision_config": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    | {"out_hidden_size": 1024},
}
PROMPT, ROOM, TURN = 128, 512, 8


def write_checkpoint(name, layers, folder):
    """With `layers`, a cut-down model to try this script on."""
    config, prefix = SMALLEST_HYBRIDS[name] | _TOKENS, "model."
    if layers:
        config |= {"num_hidden_layers": layers, "layer_types": config["layer_types"][:layers]}
        config |= {"vocab_size": 512}
    if config["model_type"] == "qwen3_5_text":  # the builder takes only the published layout
        config, prefix = _WITH_TOWER | _TOKENS | {"text_config": config}, "model.language_model."
    (folder / "config.json").write_text(json.dumps(config))
    tiny_tokenizer.write(folder, 512)
    model = load(attnc.init(folder, folder / "model.kv"), {"text_only": True}).model
    write_random_weights(model, folder / "model.safetensors", prefix)


def decode_times(folders, threads, rounds):
    """Each folder's median seconds for a token. The models take turns of a few tokens."""
    sessions = [GenaiSession(folder, threads=threads, max_length=ROOM) for folder in folders]
    times = [[] for _ in sessions]
    for session in sessions:
        session.step([list(range(20, 20 + PROMPT))])
    for _ in range(rounds):
        for session, laps in zip(sessions, times, strict=True):
            for token in range(20, 20 + TURN):
                start = time.perf_counter()
                session.step([[token]])
                laps.append(time.perf_counter() - start)
            del laps[-TURN]  # the other model's threads may still have been spinning
    return [statistics.median(laps) for laps in times]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=SMALLEST_HYBRIDS, action="append")
    parser.add_argument("--quant", choices=["none", "int4"], default="none")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--layers", type=int, help="keep this many, and a small vocabulary")
    given = parser.parse_args()
    rows = [[f"ms for a token, quant {given.quant}", "attnc", "builder", "ratio"]]
    for name in given.model or SMALLEST_HYBRIDS:
        root = CACHE / f"{name}-{given.layers or 'whole'}"
        folder = made_once(root / "checkpoint", partial(write_checkpoint, name, given.layers))
        spec, precision = folder / "model.kv", "int4" if given.quant == "int4" else "fp32"
        peer = builder_export(folder, root / f"builder-{precision}", precision)
        with tempfile.TemporaryDirectory() as scratch:
            built = attnc.compile(
                spec, Path(scratch, "model"), quant=given.quant, capacity=ROOM, text_only=True
            )
            ours, theirs = decode_times([built.folder, peer], given.threads, given.rounds)
        rows.append([name, f"{ours * 1e3:.1f}", f"{theirs * 1e3:.1f}", f"{ours / theirs:.2f}"])
    print(aligned(rows))


if __name__ == "__main__":
    main()
