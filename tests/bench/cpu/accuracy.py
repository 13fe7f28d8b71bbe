"""How far a folder's predictions lie from transformers' in f32, measured in stock genai."""

from pydoc_data.topics import topics

import numpy as np

from attnc.runtime.genai_session import GenaiSession
from tests.bench.peer import made_once

# The most prose-like pages of the language reference that ships with Python. `calibrate` has its
# own text.
PAGES = ("objects", "execmodel", "customization", "types")
PROMPT, DECODED = 448, 64  # of each page: a step on the integer product, then single tokens


def reference(checkpoint, folder):
    """The pages' ids and transformers' logits, which are kept in `folder`."""

    def write(to):
        import torch
        import transformers

        transformers.logging.disable_progress_bar()
        tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
        texts = [" ".join(topics[page].split()) for page in PAGES]
        pages = tokenizer(texts, truncation=True, max_length=PROMPT + DECODED)["input_ids"]
        model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype="float32")
        with torch.no_grad():
            np.save(to / "logits.npy", [model(torch.tensor([ids])).logits[0] for ids in pages])
        np.save(to / "ids.npy", pages)

    made_once(folder, write)
    return np.load(folder / "ids.npy").tolist(), np.load(folder / "logits.npy", mmap_mode="r")


def divergence(folder, pages, expected, threads=None):
    """Mean KL and top-1 agreement, for the prompts' positions and for the decoded ones.

    The folder must give every token's logits.
    """
    session = GenaiSession(folder, threads=threads, max_length=1024)
    scores = {"prompt": [], "decode": []}
    for ids, wanted in zip(pages, expected, strict=True):
        session.reset()
        session.step([ids[:PROMPT]])
        scores["prompt"] += map(_score, session.output("logits")[0], wanted)
        decoded = (session.step([[token]])[0] for token in ids[PROMPT:])
        scores["decode"] += map(_score, decoded, wanted[PROMPT:])
    return {
        phase: dict(zip(("kl", "top1"), np.mean(found, 0, np.float64).tolist(), strict=True))
        for phase, found in scores.items()
    }


def _score(got, want):
    got, want = _log_softmax(got), _log_softmax(want)
    return np.exp(want) @ (want - got), got.argmax() == want.argmax()


def _log_softmax(logits):
    shifted = logits - logits.max()
    return shifted - np.log(np.exp(shifted).sum())
