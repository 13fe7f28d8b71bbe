"""The names of a model folder's files, and of the caches in its graph."""

from __future__ import annotations

DECODER = "model.onnx"
EMBEDDING = "embedding.onnx"
VISION = "vision.onnx"
AUDIO = "audio.onnx"

PARTS = ("key", "value")


def is_interface(name: str) -> bool:
    """Whether a graph's input or output may have this name."""
    return "." not in name or name.split(".")[0] in ("past_key_values", "present", "scores")


def past(layer: int, part: str) -> str:
    return f"past_key_values.{layer}.{part}"


def present(layer: int, part: str) -> str:
    return f"present.{layer}.{part}"


def scores(layer: int) -> str:
    return f"scores.{layer}"
