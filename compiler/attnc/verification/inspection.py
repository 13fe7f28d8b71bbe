"""What is wrong with a model folder that shows without running it."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from attnc.diagnostics import AttncError
from attnc.manifest import Contract, Tokens
from attnc.options import Provider
from attnc.targets.target import bare_release
from attnc.verification.results import Outcome


def pad_notes(tokens: Tokens) -> Iterator[str]:
    if tokens["pad"] in tokens["stop"]:
        yield (
            f"The pad id, {tokens['pad']}, is also a stop token. onnxruntime-genai takes it for "
            "padding in a batch's prompts, and at the end of any prompt. Set `pad_token_id` in "
            "genai_config.json to a token that no prompt holds."
        )


def window_sizes(
    contract: Contract, wanted: Sequence[int], doubted: bool, notes: list[str]
) -> Iterator[Outcome]:
    """One key too many in a thousand can hide in the rounding of 16-bit or quantised weights.

    A config may state a window that no layer uses, so having none fails only a `doubted` model.
    """
    for window in (each for each in wanted if each < contract["capacity"]):
        nearest = min(contract["windows"], key=lambda own: abs(own - window), default=None)
        if nearest is None and doubted:
            notes.append(f"config.json has a window of {window}, and the model has none.")
            yield Outcome("window size", "none", 0, math.inf, 0.0, 0.0)
        elif nearest is not None and nearest != window:
            notes.append(f"config.json has a window of {window}, and the model one of {nearest}.")
            yield Outcome("window size", "none", 0, abs(nearest - window), 0.0, 0.0)


def known_faults(
    uses: Collection[str], contract: Contract, provider: Provider, release: str, notes: list[str]
) -> Iterator[Outcome]:
    """The scenarios may not reach a fault, or may take it for rounding."""
    try:
        target = replace(bare_release(provider, release)[0], dtype=contract["dtype"])
    except AttncError:
        notes.append(f"attnc does not know the faults of ONNX Runtime {release}.")
        return
    rows = {name: row for name in sorted(uses) if (row := target.row(name))}
    faults = [n for n in rows if rows[n].otherwise in ("wrong", "nan") and not target.expects(n)]
    for name in faults:
        notes.append(f"This ONNX Runtime computes the graph wrongly: {target.lack(name)}.")
    if faults:
        yield Outcome("known faults", "none", 0, len(faults), 0.0, 0.0)
