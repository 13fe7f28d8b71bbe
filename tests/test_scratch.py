import os
import signal
import subprocess
import sys

from attnc.scratch import scratch_folder

KILLED = """
import signal
from attnc.scratch import scratch_folder
with scratch_folder() as outer, scratch_folder() as inner:
    (outer / "model").write_text("weights"), (inner / "model").write_text("weights")
    signal.raise_signal(signal.SIGTERM)
"""


def test_sigterm_removes_the_folders_and_still_ends_the_process(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", KILLED], env=os.environ | {"TMPDIR": tmp_path}, capture_output=True
    )
    assert (done.returncode, done.stderr, [*tmp_path.iterdir()]) == (-signal.SIGTERM, b"", [])


def test_the_handler_is_put_back():
    before = signal.getsignal(signal.SIGTERM)
    with scratch_folder() as folder:
        assert folder.is_dir()
    assert signal.getsignal(signal.SIGTERM) is before and not folder.exists()
