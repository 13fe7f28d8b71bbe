"""Runs the scenarios of `attnc verify` on a compiled folder, for parity tests."""

import numpy as np

from attnc import manifest
from attnc.checkpoints.tensors import open_checkpoint
from attnc.runtime.driver import Driver
from attnc.runtime.genai_session import GenaiSession
from attnc.verification.comparison import compare, play
from attnc.verification.numpy_model import NumpyModel
from attnc.verification.scenarios import scenarios, subject_of

SESSIONS = {"genai": GenaiSession, "driver": Driver}


def errors(folder, reference, runtime="genai", only=None, **session_options):
    """The largest logit error of each scenario, by name.

    `reference(ids)` gives [len, vocab]; it is called as `reference(ids, media)` for media.
    """
    described = manifest.read(folder)
    session = SESSIONS[runtime](folder, **{"threads": 1, "provider": "cpu"} | session_options)
    played = {
        scenario.name: play(session, scenario, all_logits=described["contract"]["logits"] == "all")
        for scenario in scenarios(subject_of(described))
        if (runtime == "driver" or not scenario.needs_driver)
        and (only is None or scenario.name in only)
    }
    assert played and set(only or ()) <= set(played), f"no such scenario among {only}"

    def at_positions(ids, media, at):
        return np.asarray(reference(list(ids), media) if media else reference(list(ids)))[at]

    return {name: found.error for name, found in compare(played, at_positions).items()}


def assert_parity(folder, reference, runtime="genai", tolerance=1e-3, **options):
    found = errors(folder, reference, runtime, **options)
    wrong = {name: error for name, error in found.items() if not error <= tolerance}
    assert not wrong, f"{runtime} is off by {wrong}"


def numpy_reference(model, checkpoint):
    """The NumPy evaluation of a loaded spec's `model`, on a checkpoint folder."""
    return NumpyModel(model, open_checkpoint(checkpoint, model).read)
