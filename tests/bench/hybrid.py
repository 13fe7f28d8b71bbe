"""Decode times of LFM2 and Qwen3.5 against the builder's: `python -m tests.bench.hybrid`.

The checkpoints have the smallest published shapes and random weights. Run it on a quiet machine.
"""

import argparse
import json
import statistics
import tempfile
from functools import partial
from pathlib import Path

import attnc
from attnc.columns import aligned
from attnc.frontend.load import load
from tests.bench.cpu.timing import prompts_and_tokens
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
PROMPT, ROOM = 128, 1024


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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=SMALLEST_HYBRIDS, action="append")
    parser.add_argument("--quant", choices=["none", "int4", "int4_small"], default="none")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--layers", type=int, help="keep this many, and a small vocabulary")
    given = parser.parse_args()
    rows = [[f"ms for a token, quant {given.quant}", "attnc", "builder", "ratio"]]
    for name in given.model or SMALLEST_HYBRIDS:
        root = CACHE / f"{name}-{given.layers or 'whole'}"
        folder = made_once(root / "checkpoint", partial(write_checkpoint, name, given.layers))
        spec, precision = folder / "model.kv", "fp32" if given.quant == "none" else "int4"
        peer = builder_export(folder, root / f"builder-{precision}", precision)
        with tempfile.TemporaryDirectory() as scratch:
            built = attnc.compile(
                spec, Path(scratch, "model"), quant=given.quant, capacity=ROOM, text_only=True
            )
            folders, ids = {"attnc": built.folder, "builder": peer}, list(range(20, 512))
            ((_, seconds, _),) = prompts_and_tokens(
                folders, ids, [PROMPT], given.threads, given.rounds
            )
        ours, theirs = (statistics.median(seconds["decode"][label]) for label in folders)
        rows.append([name, f"{ours * 1e3:.1f}", f"{theirs * 1e3:.1f}", f"{ours / theirs:.2f}"])
    print(aligned(rows))


if __name__ == "__main__":
    main()
