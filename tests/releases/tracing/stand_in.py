"""Builds gpu.c under the names of the CUDA libraries, once for each set of wheels."""

import contextlib
import hashlib
import re
import subprocess
import tempfile
from pathlib import Path

SOURCE = Path(__file__).with_name("gpu.c")
LIBRARY = "libtraced.so"

_LOGS_ITS_NAME = '__attribute__((weak)) int {0}() {{ return trace_note("call\\t{0}\\t"); }}\n'


def libraries(wheels, headers, major, cache):
    """The files to load before `wheels` are imported, in order. `headers` are CUDA's packages."""
    made_from = SOURCE.read_bytes() + Path(__file__).read_bytes() + repr(wheels).encode()
    folder = cache / f"stand-in-{hashlib.sha256(made_from).hexdigest()[:12]}"
    if not folder.is_dir():
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            out = Path(scratch, "new")
            out.mkdir()
            _build(wheels, headers, major, out)
            with contextlib.suppress(OSError):  # another process has built it meanwhile
                out.rename(folder)
    return [folder / LIBRARY, *sorted(folder.glob("lib*.so.*"))]


def _build(wheels, headers, major, out):
    functions, names = set(), {"libcudnn.so.9"}
    for user in (file for wheel in wheels for file in wheel.rglob("libonnxruntime*cuda.so")):
        listing = subprocess.check_output(["readelf", "-W", "-d", "--dyn-syms", user], text=True)
        functions.update(re.findall(r" UND ((?:__)?(?:cu|nv)\w+)", listing))
        # Newer releases open cuDNN themselves, and look its functions up by name.
        functions.update(name.decode() for name in re.findall(rb"cudnn[A-Z]\w+", user.read_bytes()))
        names.update(re.findall(r"\[(lib(?:cu|nv)[^\]]+)\]", listing))
    declaration = "int trace_note(const char *, ...);\n"
    (out / "rest.c").write_text(declaration + "".join(map(_LOGS_ITS_NAME.format, functions)))
    (out / "empty.c").write_text("")

    def link(name, *arguments):
        command = ["cc", "-w", "-shared", "-fPIC", "-o", name, f"-Wl,-soname,{name}", *arguments]
        subprocess.run(command, cwd=out, check=True)

    # One library holds every function, so that there is one log. The rest only carry a name.
    includes = [f"-I{folder}" for package in headers for folder in package.glob("nvidia/*/include")]
    link(LIBRARY, *includes, f"-DCUDA_VERSION={major}000", SOURCE, "rest.c")
    for name in names:
        link(name, "empty.c", "-Wl,--default-symver,--no-as-needed", LIBRARY)
