"""The releases that `.ci/releases` installs, each running in a process of its own."""

import atexit
import ctypes
import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import pytest

from attnc.targets import table
from attnc.targets.target import default_genai

PINS = [str(series) for series in table.RELEASES]
NEWEST = PINS[-1]
GENAI = [str(version) for version in table.GENAI_RELEASES]
# Those at which the table's CUDA rows change, and the package that has their CUDA headers.
CUDA_PINS = {"1.25": 12, "1.26": 12, "1.27": 13, "1.28": 13, NEWEST: 13}
CUDA_HEADERS = {
    12: ["nvidia-cuda-runtime-cu12==12.9.79", "nvidia-cuda-nvcc-cu12==12.9.86"],
    13: ["nvidia-cuda-runtime==13.0.96", "nvidia-cuda-crt==13.0.88"],
}

needs_releases = [
    pytest.mark.releases,
    pytest.mark.skipif("ATTNC_RELEASES" not in os.environ, reason="run .ci/releases"),
]


def requirements():
    wanted = [f"onnxruntime=={wheel(pin)}" for pin in PINS]
    wanted += [f"onnxruntime-genai=={version}" for version in GENAI]
    if can_stand_in_for_cuda():
        wanted += [f"onnxruntime-gpu=={wheel(pin)}" for pin in CUDA_PINS]
        wanted += [package for packages in CUDA_HEADERS.values() for package in packages]
    return wanted


def can_stand_in_for_cuda():
    linux = sys.platform == "linux" and os.uname().machine == "x86_64"
    return linux and all(map(shutil.which, ("cc", "readelf")))


def wheel(pin):
    return table.RELEASES[table.Version.parse(pin)].wheel


def home(requirement):
    root = Path(os.environ["ATTNC_RELEASES"], sys.implementation.cache_tag)
    return root / requirement.replace("==", "-")


@functools.cache
def on_cpu(pin, genai=None):
    """`on_cpu("1.27")(function, ...)` calls it on that ORT, with the pin's default genai."""
    genai = genai or str(default_genai(table.Version.parse(pin)))
    folders = home(f"onnxruntime=={wheel(pin)}"), home(f"onnxruntime-genai=={genai}")
    return _Process(wheel(pin), folders, ())


@functools.cache
def on_no_gpu(pin):
    """The same for a CUDA wheel, loaded over no_gpu.c."""
    folder = home(f"onnxruntime-gpu=={wheel(pin)}")
    return _Process(wheel(pin), [folder], _stand_ins(folder, CUDA_PINS[pin]))


class _Process:
    def __init__(self, version, folders, libraries):
        arguments = version, list(map(str, folders)), list(map(str, libraries))
        self._pool = ProcessPoolExecutor(1, get_context("spawn"), _enter, arguments)

    def __call__(self, function, *arguments, **options):
        return self._pool.submit(function, *arguments, **options).result()


def _enter(version, folders, libraries):
    sys.path[:0] = folders
    for library in libraries:
        ctypes.CDLL(library)
    from attnc.runtime.libraries import onnxruntime

    assert onnxruntime().__version__ == version, "another ONNX Runtime was imported first"


def _stand_ins(folder, major):
    """Build each CUDA library that the provider uses, with every function that it may call."""
    provider = folder / "onnxruntime/capi/libonnxruntime_providers_cuda.so"
    listing = subprocess.check_output(["readelf", "-W", "-d", "--dyn-syms", provider], text=True)
    functions = set(re.findall(r" UND ((?:__)?(?:cu|nv)\w+)", listing))
    # Newer releases open cuDNN themselves, and look its functions up by name.
    functions |= {name.decode() for name in re.findall(rb"cudnn[A-Z]\w+", provider.read_bytes())}
    names = {"libcudnn.so.9", *re.findall(r"\[(lib(?:cu|nv)[^\]]+)\]", listing)}

    out = Path(tempfile.mkdtemp(prefix="attnc-no-gpu-"))
    atexit.register(shutil.rmtree, out, ignore_errors=True)
    rest = "".join(f"__attribute__((weak)) int {name}() {{ return 0; }}\n" for name in functions)
    (out / "rest.c").write_text(rest)
    headers = [f"-I{i}" for p in CUDA_HEADERS[major] for i in home(p).glob("nvidia/*/include")]
    flags = ["-w", "-fPIC", f"-DCUDA_VERSION={major}000", *headers]
    sources = [Path(__file__).with_name("no_gpu.c"), "rest.c"]
    subprocess.run(["cc", "-c", *flags, *sources], cwd=out, check=True)
    for name in names:
        link = [f"-Wl,-soname,{name},--default-symver", "-o", name]
        subprocess.run(["cc", "-shared", "no_gpu.o", "rest.o", *link], cwd=out, check=True)
    return [out / name for name in names]
