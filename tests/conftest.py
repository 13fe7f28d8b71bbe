import contextlib
import os
import re
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--update-snapshots", action="store_true", help="rewrite the snapshot files")


@pytest.fixture
def snapshot(request, tmp_path):
    """Compare text with this test's file in `snapshots/`, with the scratch folder's path hidden."""
    name = re.sub(r"[^\w.-]+", "-", request.node.name.removeprefix("test_")).strip("-")
    module = request.path.stem.removeprefix("test_")
    file = request.path.parent / "snapshots" / module / f"{name}.txt"

    def check(text):
        text = str(text).replace(f"{tmp_path}{os.sep}", "").replace(str(tmp_path), ".")
        text = text.rstrip("\n") + "\n"
        if request.config.getoption("--update-snapshots"):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text, encoding="utf-8")
        assert file.exists(), f"no snapshot yet; run pytest --update-snapshots and review {file}"
        assert text == file.read_text(encoding="utf-8")

    return check


@pytest.fixture
def handmade(tmp_path, monkeypatch):
    """A small spec and checkpoint that the test may change. See tests/support/handmade.py."""
    from tests.support.handmade import Handmade

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return Handmade(tmp_path)


@pytest.fixture
def refused(snapshot):
    """`with refused():` expects an AttncError, and compares it with the test's snapshot."""
    from attnc import AttncError

    @contextlib.contextmanager
    def expect():
        with pytest.raises(AttncError) as raised:
            yield
        snapshot(raised.value)

    return expect


@pytest.fixture
def attnc_process():
    """Run `attnc ARGUMENTS` in a new interpreter. Keyword arguments are environment variables."""

    def run(*arguments, **variables):
        command = [sys.executable, "-m", "attnc", *map(str, arguments)]
        environment = os.environ | variables
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=True)

    return run
