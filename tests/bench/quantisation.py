"""The accuracy and size of quantised builds: `python -m tests.bench.quantisation`."""

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import attnc
from attnc.checkpoints.locate import locate
from attnc.commands.plan import plan
from attnc.resources import SPECS
from attnc.runtime.genai_session import GenaiSession
from attnc.tables import table
from tests.bench.peer import CACHE, builder_export

# The most prose-like pages of the language reference that ships with Python.
PAGES = ("objects", "execmodel", "customization", "types")
PAGE_TOKENS = 512
QUANTS = ("int4_small", "int4", "int8")
READY = (SPECS / "smollm2.kv", SPECS / "gpt2.kv")


def transformers_model(checkpoint):
    """The model in f32, and the pages' ids."""
    import transformers

    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    texts = [" ".join(topics[page].split()) for page in PAGES]
    pages = tokenizer(texts, truncation=True, max_length=PAGE_TOKENS)["input_ids"]
    assert all(len(ids) == PAGE_TOKENS for ids in pages)
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype="float32")
    return model.requires_grad_(False), pages


def logits_in_transformers(model, pages):
    import torch

    return [model(torch.tensor([ids])).logits[0].numpy() for ids in pages]


def logits_in_genai(folder, pages):
    session = GenaiSession(folder, threads=1, max_length=2 * PAGE_TOKENS)
    for ids in pages:
        session.reset()
        session.step([ids])
        yield session.output("logits")[0]


def round_like_the_builder(model):
    """Rounds the linears and a tied table in place, and gives the bytes that they would take.

    Blocks of 32 are symmetric, with an f32 scale that puts the largest weight at -8. Activations
    stay in f32, which flatters the builder.
    """
    size, head = 0, model.get_output_embeddings().weight
    for name, weight in model.named_parameters():
        if weight is not head and (weight.ndim < 2 or "wpe" in name):
            size += 4 * weight.numel()
            continue
        rows = weight if weight is head else weight.T  # GPT-2's linears are [in, out]
        blocks = rows.reshape(-1, 32)
        scales = blocks.gather(1, blocks.abs().argmax(1, keepdim=True)) / -8
        rows.copy_(((blocks / scales).round().clamp(-8, 7) * scales).reshape(rows.shape))
        size += weight.numel() * 5 // 8
    return size


def accuracy(found, expected):
    """Mean KL divergence, and top-1 agreement."""
    scores = []
    for page in zip(found, expected, strict=True):
        for got, want in zip(*page, strict=True):
            got, want = _log_softmax(got), _log_softmax(want)
            scores.append((np.exp(want) @ (want - got), got.argmax() == want.argmax()))
    return np.mean(scores, axis=0, dtype=np.float64)


def _log_softmax(logits):
    shifted = logits - logits.max()
    return shifted - np.log(np.exp(shifted).sum())


def _size(folder):
    return sum(file.stat().st_size for file in folder.glob("model.onnx*"))


def report(spec, quants, scratch):
    checkpoint = locate(plan(spec).model.checkpoint)
    model, pages = transformers_model(checkpoint)
    expected, found = logits_in_transformers(model, pages), {}
    if spec.stem == "gpt2":  # the builder cannot export it
        size = round_like_the_builder(model)
        found["builder's rounding"] = (
            *accuracy(logits_in_transformers(model, pages), expected),
            size,
        )
    else:
        out = CACHE / spec.stem / f"builder-{checkpoint.name}"
        folder = builder_export(checkpoint, out, "int4", all_logits=True)
        found["builder int4"] = *accuracy(logits_in_genai(folder, pages), expected), _size(folder)
    for quant in quants:
        folder = attnc.compile(spec, scratch / quant, quant=quant, logits="all").folder
        found[quant] = *accuracy(logits_in_genai(folder, pages), expected), _size(folder)
    rows = [[spec.name, "top-1", "KL", "MB"]]
    peer_divergence, _, peer_size = next(iter(found.values()))
    for name, (divergence, agreement, size) in found.items():
        loss = f"{divergence:.4f} ({divergence / peer_divergence:.2f})"
        rows.append([name, f"{agreement:.1%}", loss, f"{size / 1e6:.1f} ({size / peer_size:.2f})"])
    return table(rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("specs", nargs="*", type=Path, default=READY)
    parser.add_argument("--quants", nargs="+", choices=QUANTS, default=QUANTS)
    given = parser.parse_args()
    for spec in given.specs:
        with tempfile.TemporaryDirectory() as scratch:
            print(report(spec, given.quants, Path(scratch)), end="\n\n", flush=True)
