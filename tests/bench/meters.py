"""What a process costs."""

import json
import os
import subprocess
import sys
import time
from typing import NamedTuple

ATTNC = [sys.executable, "-c", "from attnc.cli import main; main()"]
# A child inherits its parent's peak memory, so a small process starts the one that is measured.
_METER = (
    "import resource, subprocess, sys;"
    "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
    "used = resource.getrusage(resource.RUSAGE_CHILDREN);"
    "print([used.ru_utime + used.ru_stime, used.ru_maxrss / 1024])"
)


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_mib: float


def measured(command, **environment):
    """The cost of a whole process with its children. The peak is the largest one's. Linux only."""
    os.sync()  # or it would wait for the last run's writes
    start = time.perf_counter()
    metered = [sys.executable, "-Sc", _METER, *command]
    done = subprocess.run(metered, capture_output=True, text=True, env=os.environ | environment)
    if done.returncode:
        raise RuntimeError(done.stderr[-3000:])
    return Cost(time.perf_counter() - start, *json.loads(done.stdout))
