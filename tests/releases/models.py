"""Tiny models compiled for a pin, and how far a release's logits are from transformers'."""

import functools
import hashlib
from pathlib import Path

import attnc
from attnc.frontend.load import load
from attnc.verification.comparison import compare
from tests.releases import jobs
from tests.support.parity import numpy_reference
from tests.support.tiny import tiny

TOLERANCE = 1e-3


@functools.cache
def compiled(name, **options):
    model = tiny(name)
    label = "-".join(f"{key}={value}" for key, value in options.items())
    return attnc.compile(model.spec, model.folder.with_name(f"out-{label}"), capacity=64, **options)


def worst_error(process, model, folder, runtime, only=None, skip=()):
    """The largest logit error in any scenario, and that scenario's name."""
    key = process, model, runtime, only, skip, _digest(folder)  # many pins give the same files
    if key not in _SEEN:
        found = compare(process(jobs.traces, folder, runtime, only, skip), _reference(model))
        _SEEN[key] = max((comparison.error, name) for name, comparison in found.items())
    return _SEEN[key]


_SEEN = {}


def _digest(folder):
    files = sorted([*Path(folder).glob("*.onnx"), *Path(folder).glob("genai_config.json")])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).digest()


@functools.cache
def _reference(model):
    of_text = functools.cache(model.logits)
    with_media = numpy_reference(load(model.spec, {}).model, model.folder)
    return lambda ids, media, at: (with_media(list(ids), media) if media else of_text(ids))[at]
