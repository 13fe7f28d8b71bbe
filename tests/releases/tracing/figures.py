"""The traced figures of three full-size models, which the tests hold and the benchmark prints."""

from dataclasses import dataclass

import numpy as np

from tests.releases.tracing import trace
from tests.releases.tracing.records import Step, Trace
from tests.support.ready import ROOM, ready

__all__ = ["AN_IMAGE", "ROOM", "SUBJECTS", "Figures", "figures_of", "ready"]

# What a prefill reads back when its longest image has Gemma-4's usual number of tokens.
AN_IMAGE = (np.int64(280),)


@dataclass(frozen=True)
class Subject:
    """The heads and the window of a model's first layer, if that has a window."""

    heads: int | None = None
    window: int | None = None


SUBJECTS = {
    "llama3.2": Subject(),
    "gemma4": Subject(16, 1024),
    "gemma4-transformers": Subject(16, 1024),
}


@dataclass(frozen=True)
class Figures:
    """A token at 8k, the same under capture, and prompts of 32,768 and of 2,048 in 128k of room.

    `arithmetic` is the most that a windowed layer does in a prefill, as a multiple of its window's.
    """

    token: Trace
    captured: Trace
    long: Trace
    roomy: Trace
    arithmetic: float | None


def figures_of(subject, folder, for_capture):
    token, *prefills = trace(
        folder,
        Step(8191, 1),
        Step(0, 32768, reads=AN_IMAGE),
        Step(0, 2048, room=ROOM, reads=AN_IMAGE),
        Step(8192, 8192, reads=AN_IMAGE),
    )
    [captured] = trace(for_capture, Step(8191, 1), capture=True)
    ran = [traced for traced in prefills if subject.window and not traced.error]
    arithmetic = max((t.arithmetic(0, subject.heads, subject.window) for t in ran), default=None)
    return Figures(token, captured, *prefills[:2], arithmetic)
