"""The releases that `.ci/releases` installs, each running in a process of its own."""

import ctypes
import functools
import os
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import pytest

from attnc.targets import table
from attnc.targets.target import bare_release, default_genai

PINS = [str(series) for series in table.RELEASES]
NEWEST = PINS[-1]
GENAI = [str(version) for version in table.GENAI_RELEASES]
# Those at which the table's CUDA rows change, and the package that has their CUDA headers.
CUDA_PINS = {"1.25": 12, "1.26": 12, "1.27": 13, "1.28": 13, NEWEST: 13}
LOGGING_PINS = [pin for pin in CUDA_PINS if bare_release("cuda", pin)[0].expects("kernel_log")]
CUDA_HEADERS = {
    12: ["nvidia-cuda-runtime-cu12==12.9.79", "nvidia-cuda-nvcc-cu12==12.9.86"],
    13: ["nvidia-cuda-runtime==13.0.96", "nvidia-cuda-crt==13.0.88"],
}
CUDA_GENAI = f"onnxruntime-genai-cuda=={GENAI[-1]}"

_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "attnc-releases"
FOLDER = Path(os.environ.get("ATTNC_RELEASES") or _CACHE).resolve()

needs_releases = [
    pytest.mark.releases,
    pytest.mark.skipif("ATTNC_RELEASES" not in os.environ, reason="run .ci/releases"),
]


def requirements():
    wanted = [f"onnxruntime=={wheel(pin)}" for pin in PINS]
    wanted += [f"onnxruntime-genai=={version}" for version in GENAI]
    if can_stand_in_for_cuda():
        wanted += [CUDA_GENAI, *(f"onnxruntime-gpu=={wheel(pin)}" for pin in CUDA_PINS)]
        wanted += [package for packages in CUDA_HEADERS.values() for package in packages]
    return wanted


def can_stand_in_for_cuda():
    linux = sys.platform == "linux" and os.uname().machine == "x86_64"
    return linux and all(map(shutil.which, ("cc", "readelf", "c++filt")))


needs_tracer = [
    *needs_releases,
    pytest.mark.skipif(not can_stand_in_for_cuda(), reason="needs x86-64 Linux and a C compiler"),
]


def wheel(pin):
    return table.RELEASES[table.Version.parse(pin)].wheel


def wheel_folder(requirement):
    return FOLDER / sys.implementation.cache_tag / requirement.replace("==", "-")


@functools.cache
def on_cpu(pin, genai=None):
    """`on_cpu("1.27")(function, ...)` calls it on that ORT, with the pin's default genai."""
    genai = genai or str(default_genai(table.Version.parse(pin)))
    folders = (
        wheel_folder(f"onnxruntime=={wheel(pin)}"),
        wheel_folder(f"onnxruntime-genai=={genai}"),
    )
    return _Process(wheel(pin), folders, ())


def on_no_gpu(pin, gpu="a100"):
    """The same for a CUDA wheel, over a stand-in for that GPU. The newest comes with genai's."""
    return _traced(pin, gpu)


def environment_of_no_gpu():
    """Variables under which any command gets the newest CUDA wheel, over a stand-in for an A100."""
    wheels, libraries = _stand_in(NEWEST)
    paths = filter(None, [*map(str, wheels), os.environ.get("PYTHONPATH")])
    return {
        "PYTHONPATH": os.pathsep.join(paths),
        "LD_LIBRARY_PATH": str(libraries[0].parent),
        "TRACE_READS_ZERO": "1",
    }


@functools.cache
def _traced(pin, gpu):
    from tests.releases.tracing import device

    process = _Process(wheel(pin), *_stand_in(pin))
    process(device.become, gpu)
    return process


def _stand_in(pin):
    from tests.releases.tracing import stand_in

    wheels = [
        wheel_folder(f"onnxruntime-gpu=={wheel(pin)}"),
        *([wheel_folder(CUDA_GENAI)] * (pin == NEWEST)),
    ]
    headers = [wheel_folder(package) for package in CUDA_HEADERS[CUDA_PINS[pin]]]
    if missing := [folder.name for folder in (*wheels, *headers) if not folder.is_dir()]:
        raise FileNotFoundError(f"run .ci/releases to install {', '.join(missing)}")
    return wheels, stand_in.libraries(wheels, headers, CUDA_PINS[pin], wheels[0].parent)


class _Process:
    def __init__(self, version, folders, libraries):
        arguments = version, list(map(str, folders)), list(map(str, libraries))
        self._pool = ProcessPoolExecutor(1, get_context("spawn"), _enter, arguments)

    def __call__(self, function, *arguments, **options):
        return self._pool.submit(function, *arguments, **options).result()


def _enter(version, folders, libraries):
    sys.path[:0] = folders
    for library in libraries:
        ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
    from attnc.runtime.libraries import onnxruntime

    assert onnxruntime().__version__ == version, "another ONNX Runtime was imported first"
