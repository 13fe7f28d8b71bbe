"""A command that is told to stop leaves no temporary folder."""

import os
import signal
import subprocess
import sys

import pytest

from attnc.signals import unwinding

# Stops itself while the model's weights are being written.
STOPPED = """
import signal, attnc, attnc.cli
from attnc.output.folder import Folder
Folder.update = lambda *_: signal.raise_signal(signal.SIGTERM)
"""


@pytest.mark.parametrize(
    "call",
    [
        "attnc.cli.main(['verify', 'model.kv'])",
        "attnc.cli.main(['compile', 'model.kv', '-o', 'temporary/model'])",
        "attnc.calibrate('model.kv', text=[[1, 2, 3]])",
    ],
)
def test_sigterm_leaves_nothing(handmade, call):
    (temporary := handmade.root / "temporary").mkdir()
    environment = os.environ | {"TMPDIR": str(temporary)}
    command = [sys.executable, "-c", STOPPED + call]
    ended = subprocess.run(command, cwd=handmade.root, env=environment, capture_output=True)
    assert ended.returncode == -signal.SIGTERM and b"Traceback" not in ended.stderr
    assert [path.name for path in temporary.iterdir() if path.is_dir()] == []


def test_a_programs_own_handler_stays():
    heard = []
    before = signal.signal(signal.SIGTERM, lambda *_: heard.append("stop"))
    try:
        with unwinding():
            signal.raise_signal(signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert heard == ["stop"]
