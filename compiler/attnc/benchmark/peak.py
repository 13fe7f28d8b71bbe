"""Peak resident memory of one long step, in a process of its own so that nothing else counts."""

from __future__ import annotations

import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np

from attnc.diagnostics import AttncError, error
from attnc.runtime import images
from attnc.runtime.genai_session import GenaiSession
from attnc.runtime.session import Array

Arrival = Literal["prompt", "turn", "image", "none"]
ARRIVALS: tuple[Arrival, ...] = get_args(Arrival)
_FIRST_TURN = 16
_IMAGE_TOKENS = 280


def peak_memory(
    folder: Path, rows: Array, arrival: Arrival, settings: dict[str, Any]
) -> int | None:
    """Bytes on the host, from loading the model to its first decode step. The last column of
    `rows` is that step. `settings` are `GenaiSession`'s."""
    if arrival == "none" or sys.platform == "win32":
        return None
    request = json.dumps([str(folder), rows.tolist(), arrival, settings])
    command = [sys.executable, "-P", "-m", __name__]
    child = subprocess.run(command, input=request, capture_output=True, text=True, check=False)
    if child.returncode:
        raise error(
            f"measuring the memory of {folder} failed with status {child.returncode}",
            notes=child.stderr.strip().splitlines()[-3:],
            hint="`--memory none` leaves it out",
        )
    return int(child.stdout.split()[-1])


def _work(folder: str, tokens: list[list[int]], arrival: Arrival, settings: dict[str, Any]) -> None:
    session = GenaiSession(folder, **settings)
    rows = np.array(tokens)
    first = min(_FIRST_TURN, rows.shape[1] - 2) if arrival == "turn" else 0
    if first and session.contract:  # a prefix must arrive in one step
        first = max(first, session.contract["prefix"])
    if 0 < first < rows.shape[1] - 1:
        session.step(rows[:, :first].tolist())
    else:
        first = 0
    media = None
    entry = session.contract["media"] if session.contract else None
    if arrival == "image" and entry:
        count = min(_IMAGE_TOKENS, (rows.shape[1] - 1) // 2)
        media = images.made_up(entry, [count] * len(rows), np.random.default_rng(0))
        for row, image in zip(rows, images.split(media, entry), strict=True):
            own = images.placeholders(entry, image)
            if (start := (len(row) - 2 - len(own)) // 2) < 0:
                raise error(f"an image takes {len(own)} tokens", hint="raise the prompt's length")
            row[start : start + len(own)] = own
    session.step(rows[:, first:-1].tolist(), media)
    session.step(rows[:, -1:].tolist())


def _peak_bytes() -> int:
    if sys.platform == "linux":
        # getrusage would report the parent's peak, which Linux carries across exec.
        [kibibytes] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        return 1024 * int(kibibytes)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


if __name__ == "__main__":
    try:
        _work(*json.load(sys.stdin))
    except AttncError as refusal:
        sys.exit(refusal.diagnostics[0].message)
    print(_peak_bytes())
