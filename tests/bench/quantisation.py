"""Accuracy, size and decode time of quantised builds: `python -m tests.bench.quantisation`."""

import argparse
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import attnc
from attnc.checkpoints.locate import locate
from attnc.commands.plan import plan
from attnc.resources import SPECS
from attnc.runtime.genai_session import GenaiSession
from attnc.tables import table
from tests.bench.peer import builder_export

# The most prose-like pages of the language reference that ships with Python.
PAGES = ("objects", "execmodel", "customization", "types")
PAGE_TOKENS = 512
LENGTHS, ROUNDS, TURN = (128, 2048), 24, 8


def reference(checkpoint):
    """The pages' ids, and transformers' f32 log-probabilities after each id."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype="float32")
    texts = [" ".join(topics[page].split()) for page in PAGES]
    pages = tokenizer(texts, truncation=True, max_length=PAGE_TOKENS)["input_ids"]
    assert all(len(ids) == PAGE_TOKENS for ids in pages)
    with torch.no_grad():
        return [
            (ids, model(torch.tensor([ids])).logits[0].log_softmax(-1).numpy()) for ids in pages
        ]


def accuracy(session, pages):
    """Mean KL divergence and top-1 agreement, with every token fed as a decode step."""
    scores = []
    for ids, expected in pages:
        session.reset()
        for token, want in zip(ids, expected, strict=True):
            got = session.step([[token]])[0]
            got -= got.max()
            got -= np.log(np.exp(got).sum())
            scores.append(((np.exp(want) * (want - got)).sum(), got.argmax() == want.argmax()))
    return np.mean(scores, axis=0, dtype=np.float64)


def decode_seconds(sessions, ids, length):
    """The median time of a step. The models take short turns, so that noise meets them alike."""
    times = {name: [] for name in sessions}
    for session in sessions.values():
        session.reset()
        session.step([ids[:length]])
    for turn in np.reshape(ids[: ROUNDS * TURN], (ROUNDS, TURN)).tolist():
        for name, session in sessions.items():
            for token in turn:
                start = time.perf_counter()
                session.step([[token]])
                times[name].append(time.perf_counter() - start)
    return {name: np.median(found) for name, found in times.items()}


def builds(spec, checkpoint, scratch):
    """The first build is the one that the others are compared with."""
    if spec.stem == "smollm2":
        folders = {"builder int4": builder_export(checkpoint, "int4")}
    else:  # the builder cannot export GPT-2
        flat = scratch / "flat.kv"
        overrides = 'target cpu { quant_overrides = [["*", int4]],'
        flat.write_text(spec.read_text().replace("target cpu {", overrides))
        folders = {"all in 4 bits": attnc.compile(flat, scratch / "flat", quant="int4").folder}
    for quant in ("int4", "int8"):
        folders[quant] = attnc.compile(spec, scratch / quant, quant=quant).folder
    return folders


def report(spec, scratch):
    checkpoint = locate(plan(spec).model.checkpoint)
    pages = reference(checkpoint)
    folders = builds(spec, checkpoint, scratch)
    sessions = {name: GenaiSession(folder, threads=1) for name, folder in folders.items()}
    ids = [token for page, _ in pages for token in page]
    lengths = [n for n in LENGTHS if n < sessions["int4"].max_length]
    seconds = [decode_seconds(sessions, ids, length) for length in lengths]
    rows, first = [[spec.name, "top-1", "KL", "MB", *(f"ms at {n}" for n in lengths)]], None
    for name, session in sessions.items():
        divergence, agreement = accuracy(session, pages)
        size = sum(file.stat().st_size for file in folders[name].glob("model.onnx*"))
        figures = np.array([divergence, size / 1e6, *(found[name] * 1e3 for found in seconds)])
        first = figures if first is None else first
        cells = (f"{n:.4g} ({n / base:.2f})" for n, base in zip(figures, first, strict=True))
        rows.append([name, f"{agreement:.1%}", *cells])
    return table(rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["smollm2", "gpt2"])
    for model in parser.parse_args().models:
        with tempfile.TemporaryDirectory() as scratch:
            print(report(SPECS / f"{model}.kv", Path(scratch)), end="\n\n", flush=True)
