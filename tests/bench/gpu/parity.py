"""Small random models with real head sizes, against the NumPy reference."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

import attnc
from attnc.checkpoints.tensors import open_checkpoint
from attnc.commands.compile import compile_plan
from attnc.frontend.load import load
from attnc.lowering.pipeline import make_plan
from attnc.runtime.libraries import installed_release
from attnc.verification.numpy_model import NumpyModel
from attnc.verification.shrink import with_random_checkpoint
from tests.bench.gpu.stepper import Stepper

SPECS = Path(__file__).with_name("specs")
_CAPTURE = {"needs": ["graph_capture"]}
_CONTRIB, _STANDARD = {"contrib": True}, {"contrib": False}

# Each has its spec, and the options of its build.
CASES = {
    "rings and images": ("gemma", _STANDARD),
    "rings and images, contrib": ("gemma", _CONTRIB),
    "rings and images, capture": ("gemma", _CAPTURE),
    "int4, with images": ("gemma", {"quant": "int4"}),
    "maskless": ("dense", {"form": "maskless"}),
    "external": ("dense", {"form": "external"}),
    "internal": ("dense", {"form": "internal"}),
    "gqa": ("dense", {"form": "gqa"}),
    "internal, with a window": ("ringed", {"form": "internal"}),
    "gqa, with a window": ("ringed", {"form": "gqa"}),
    "contrib": ("dense", _CONTRIB),
    "int4": ("dense", {"quant": "int4"}),
    "int8 cache": ("dense", {"cache_dtype": "int8"}),
    "experts": ("experts", {}),
    "experts in int4": ("experts", {"quant": "int4"}),
    "MXFP4 and sinks": ("mxfp4", {}),
    "recurrent state": ("recurrent", _STANDARD),
    "recurrent state, contrib": ("recurrent", _CONTRIB),
}
REPLAYS = {"replayed": _STANDARD, "replayed, contrib": _CONTRIB}
# A token that is not written to its ring, or a stale position, moves logits by about 1.
_REPLAY_TOLERANCE = {"f16": 0.15, "bf16": 0.6}
_PROMPT, _TOKENS, _ROOM = 20, 24, 256  # the ring of `ringed.kv` wraps among the tokens


def verified(case, dtype, device):
    """Yields the verdict of `attnc verify`: through genai if it is installed, else the driver."""
    spec, options = CASES[case]
    options = options | {"dtype": dtype, "ort": installed_release(), "capacity": _ROOM}
    result = attnc.verify(SPECS / f"{spec}.kv", shrink=True, **options)
    refused = [o.scenario for o in result.outcomes if o.runtime != "none" and not o.positions]
    worst = max(result.outcomes, key=lambda outcome: outcome.error / (outcome.tolerance or 1))
    found = {"passed": result.passed, "off_by": worst.error, "tolerance": worst.tolerance}
    if refused:
        notes = (note for note in result.notes if any(name in note for name in refused))
        found |= {"refused": refused, "error": " ".join(notes)}
    yield {**found, "worst": worst.scenario, "details": result.as_data()}


def replayed(case, dtype, device):
    """Yields the verdict on tokens that plain ONNX Runtime captures and replays."""
    options = {"dtype": dtype, "ort": installed_release(), "capacity": _ROOM}
    options |= _CAPTURE | REPLAYS[case]
    spec = load(SPECS / "ringed.kv", options, shrink=True)
    ids = np.random.default_rng(0).integers(8, spec.model.vocab, _PROMPT + _TOKENS).tolist()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        checkpoint = Path(scratch, "checkpoint")
        model = with_random_checkpoint(spec.model, checkpoint, on_grid=False)
        plan = make_plan(replace(spec, model=model), options)
        stepper = Stepper(compile_plan(plan, Path(scratch, "out"), no_weights=False).folder, device)
        stepper.start(_ROOM)
        got = [stepper.step(step) for step in (ids[:_PROMPT], *([i] for i in ids[_PROMPT:]))]
        want = NumpyModel(model, open_checkpoint(checkpoint, model).read)(ids)[_PROMPT - 1 :]
    errors, tolerance = np.abs(got - want).max(axis=1), _REPLAY_TOLERANCE[dtype]
    found = {"off_by": float(errors.max()), "tolerance": tolerance}
    yield {"passed": bool(errors.max() <= tolerance), **found, "details": errors.tolist()}
