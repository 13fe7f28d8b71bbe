"""Image towers against transformers with SDPA, in f32: `python -m tests.bench.towers`.

The towers have the published sizes and random weights, in front of a tiny decoder. The target is
0.8 of transformers' time. Run it on a quiet machine.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import transformers

import attnc
from attnc import manifest
from attnc.columns import aligned
from attnc.runtime import binding, images
from tests.support import tiny_tokenizer as ids
from tests.support.tiny import make

TARGET = 0.8
_QWEN = {"depth": 12, "hidden_size": 768, "intermediate_size": 3072, "num_heads": 12}
_QWEN_IDS = {
    "vision_start_token_id": ids.BEGIN_IMAGE,
    "image_token_id": ids.IMAGE,
    "vision_end_token_id": ids.END_IMAGE,
}
# The tiny checkpoint, the changes to it, and the tokens of a small and of a large image.
TOWERS = {
    "gemma4-e2b": (
        "gemma4-e",
        {"vision_config": {"use_clipped_linears": True}, "audio_config": None, "hidden_size": 1536},
        (70, 280),
    ),
    "qwen3.5-0.8b": (
        "qwen3_5",
        {"vision_config": _QWEN | {"out_hidden_size": 1024}, "hidden_size": 1024},
        (64, 880),
    ),
}


def prepared(name, root):
    """The folder, and transformers' model. Its own initialisation keeps activations in range."""
    base, changes, _ = TOWERS[name]
    checkpoint = make(base, root / "checkpoint", **changes).folder
    config = transformers.AutoConfig.from_pretrained(checkpoint)
    config.update(_QWEN_IDS if base == "qwen3_5" else {})
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="sdpa")
    for key, bound in model.named_buffers():
        if key.endswith(("put_min", "put_max")):
            bound.fill_(-20.0 if key.endswith("min") else 20.0)
    model.save_pretrained(checkpoint)
    spec = attnc.init(checkpoint, root / "model.kv")
    return attnc.compile(spec, root / "model", capacity=512).folder, model.eval()


def race(folder, model, tokens, threads, rounds):
    """The patches, each side's median seconds, and the features' largest difference."""
    contract = manifest.read(folder)["contract"]
    options = binding.session_options(threads, contract["session_options"])
    session = onnxruntime.InferenceSession(folder / "vision.onnx", options)
    media = images.made_up(contract["media"], [tokens], np.random.default_rng(0))
    if images.PATCH_POSITIONS in media:  # padding would cost only transformers
        real = media[images.PATCH_POSITIONS][0, :, 0] >= 0
        media = {name: np.ascontiguousarray(array[:, real]) for name, array in media.items()}
    tensors = [torch.tensor(array) for array in media.values()]

    def theirs():
        with torch.inference_mode():
            return model.model.get_image_features(*tensors).pooler_output[0].numpy()

    sides, times = (lambda: session.run(None, media)[0], theirs), ([], [])
    error = np.abs(sides[0]() - sides[1]()).max()
    for _ in range(rounds):
        for side, laps in zip(sides, times, strict=True):
            time.sleep(0.2)  # the other's threads may still be spinning
            start = time.perf_counter()
            side()
            laps.append(time.perf_counter() - start)
    return media[images.PIXELS].shape[-2], *map(statistics.median, times), error


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("towers", nargs="*", default=list(TOWERS))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    rows = [["tower", "patches", "attnc, s", "transformers, s", "ratio", "target", "difference"]]
    for name in arguments.towers:
        with tempfile.TemporaryDirectory() as scratch:
            folder, model = prepared(name, Path(scratch))
            for tokens in TOWERS[name][2]:
                count, ours, theirs, error = race(
                    folder, model, tokens, arguments.threads, arguments.rounds
                )
                met = "met" if ours <= TARGET * theirs else "MISSED"
                figures = f"{ours:.2f}", f"{theirs:.2f}", f"{ours / theirs:.2f}"
                rows.append([name, str(count), *figures, met, f"{error:.0e}"])
    print(aligned(rows))


if __name__ == "__main__":
    main()
