"""Everything that a first run on a GPU should show, within minutes: parity, times and kernels.

python -m tests.bench.gpu [--out gpu.json]

It needs no checkpoint, torch or network, and uses genai only if that is installed. The results go
into one JSON file as they come. The exit code is 1 if any is wrong, failed or was left out.
"""

import argparse
import os
import queue
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from attnc.runtime.libraries import is_available, onnxruntime, preload_problems
from attnc.runtime.profiling import machine
from tests.bench.gpu import builder_graph, parity, speed
from tests.bench.gpu.report import Report
from tests.bench.gpu.workers import Worker

PARTS = ("parity", "times", "kernels")
_MOST_WORKERS = 8
_PARITY_SHARE, _JOB_SHARE = 0.35, 0.4  # of all the time, and of what one part has


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--out", type=Path, default=Path("gpu.json"))
    add("--minutes", type=float, default=7.5, help="what is not done by then is left out")
    add("--parts", nargs="+", choices=PARTS, default=PARTS)
    add("--dtypes", nargs="+", choices=("f16", "bf16"), default=("f16", "bf16"), help="of parity")
    add("--models", nargs="+", choices=builder_graph.NAMES, default=builder_graph.NAMES)
    add("--small", action="store_true", help="time six layers of each model, on short prompts")
    add("--cpu", action="store_true", help="only parity, in f16, on the CPU provider")
    given = parser.parse_args()
    if given.cpu:
        given.parts, given.dtypes, os.environ["CUDA_VISIBLE_DEVICES"] = ["parity"], ["f16"], ""
    elif not is_available("cuda"):
        advice = "ONNX Runtime finds no CUDA device. Install `.[cuda]`, or pass --cpu."
        sys.exit("\n".join([*preload_problems(onnxruntime()), advice]))
    for variable in "OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS":  # the workers share the cores
        os.environ.setdefault(variable, "1")

    report, seconds = Report(given.out, machine.describe()), 60 * given.minutes
    share = _PARITY_SHARE if len(given.parts) > 1 else 1
    workers = min(os.cpu_count() or 1, _MOST_WORKERS)
    if "parity" in given.parts:
        _run(_parity_jobs(given), report, workers, share * seconds)
    timed = (job for job in _speed_jobs(given) if job[0] in given.parts)
    _run(timed, report, 1, seconds, alone=not given.small)
    problems = report.finish()
    print(f"{problems or 'No'} results are wrong, failed or left out. All are in {given.out}.")
    return int(problems > 0)


def _parity_jobs(given):
    device = "cpu" if given.cpu else "cuda"
    for dtype in given.dtypes:
        for function, cases in (parity.verified, parity.CASES), (parity.replayed, parity.REPLAYS):
            for case in cases:
                yield "parity", {"case": case, "dtype": dtype}, function, (case, dtype, device)


def _speed_jobs(given):
    """The most telling come first, in case time runs out."""
    size = speed.SMALL if given.small else speed.FULL
    for part, builds in (
        ("times", ["standard", "contrib", "builder", "capture"]),
        ("kernels", ["standard", "contrib"]),
        ("times", ["builder-capture", "contrib-capture", "int4"]),
    ):
        for name in given.models:
            for build in builds:
                title = {"model": name, "build": build}
                yield part, title, getattr(speed, part), (name, build, size)


def _run(jobs, report, count, until, alone=False):
    """A job that is `alone` has a new process, and so all the GPU's memory."""
    pending = queue.SimpleQueue()
    for job in (*jobs, *[None] * count):
        pending.put(job)

    def work(_):
        with closing(Worker()) as worker:
            for part, title, function, arguments in iter(pending.get, None):
                left = min(report.started + until - time.monotonic(), _JOB_SHARE * until)
                late = [{"error": "left out, for lack of time"}]
                for result in worker.results(function, arguments, left) if left > 0 else late:
                    report.add(part, title | result)
                if alone:
                    worker.close()

    with ThreadPoolExecutor(count) as pool:
        list(pool.map(work, range(count)))


if __name__ == "__main__":
    sys.exit(main())
