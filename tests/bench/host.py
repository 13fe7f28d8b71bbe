"""The host's time and the launches for one CUDA token, beside those of genai's model builder.

python -m tests.bench.host [--models NAME...] [--builds NAME...] [--genai] [--folders PATH...]

Run `.ci/releases` once first. No GPU and no weights are needed. The real CUDA provider runs over a
stand-in whose launches are free, so the time is a floor under a token's on any GPU.
"""

import argparse
import hashlib
import shutil
from pathlib import Path

import attnc
from attnc import AttncError
from attnc.columns import aligned
from attnc.resources import SPECS, STDLIB
from tests.bench import peer
from tests.bench.cuda import builder_folder
from tests.bench.gpu import builder_graph
from tests.releases.installed import NEWEST, on_no_gpu
from tests.releases.tracing import timing
from tests.support.ready import BUILDS, ready


def hollow(name, build):
    """A ready spec's folder without weights, kept until the compiler or the spec changes."""
    package = Path(attnc.__file__).parent
    sources = [*package.rglob("*.py"), *package.rglob("*.toml"), *STDLIB.rglob("*.kv")]
    content = b"".join(file.read_bytes() for file in (*sorted(sources), SPECS / f"{name}.kv"))
    builds = peer.CACHE / "hollow" / _digest(bytes(package)) / f"{name}-{build}"
    folder = builds / _digest(content)
    if not folder.exists():
        shutil.rmtree(builds, ignore_errors=True)
        builds.mkdir(parents=True)
        ready(name, builds, **BUILDS[build]).rename(folder)
    return folder


def _digest(content):
    return hashlib.sha256(content).hexdigest()[:12]


def _folders(name, builds):
    for build in builds:
        try:
            yield build, hollow(name, build)
        except AttncError as refusal:
            print(f"{name}, {build}: {refusal.diagnostics[0].message}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--models", nargs="+", default=builder_graph.NAMES, help="ready specs, by name")
    add("--builds", nargs="*", choices=BUILDS, default=BUILDS)
    add("--folders", nargs="+", type=Path, default=[], help="other folders to race as well")
    add("--genai", action="store_true", help="time it through genai too, with its media sessions")
    add("--past", type=int, default=4000)
    add("--room", type=int, default=8192, help="genai's max_length")
    given = parser.parse_args()
    print(f"ORT {NEWEST} over a stand-in for an A100: f16, batch 1, at {given.past} tokens.")
    for name in given.models:
        folders = dict(_folders(name, given.builds)) | {str(path): path for path in given.folders}
        if name in builder_graph.NAMES:
            folders["builder"] = builder_folder(name)
        rows = [[f"{name}.kv"], *([label] for label in folders)]
        for runtime in ["ORT", *["genai"] * given.genai]:
            sizes = [*folders.values()], given.past, given.room
            costs = on_no_gpu(NEWEST)(timing.race, *sizes, through_genai=runtime == "genai")
            rows[0] += [f"{runtime}: ms", "of the last", "launches"]
            for row, (seconds, launches) in zip(rows[1:], costs, strict=True):
                row += [f"{seconds * 1e3:.2f}", f"{seconds / costs[-1].seconds:.2f}", str(launches)]
        print(f"\n{aligned(rows)}", flush=True)


if __name__ == "__main__":
    main()
