import pytest

from attnc.commands.plan import plan
from attnc.emission import graphs, serialising


@pytest.fixture
def request_and_files(handmade, monkeypatch):
    planned = plan(handmade.spec)
    request = graphs.build(planned), planned.target, planned.storage.offsets
    monkeypatch.setattr(serialising, "_worth_a_child", lambda: True)
    return request, serialising.serialise(*request)


def test_a_child_gives_the_same_bytes(handmade, request_and_files, monkeypatch):
    request, files = request_and_files
    monkeypatch.chdir(handmade.root)
    (handmade.root / "pickle.py").write_text("raise SystemExit")  # must not be imported
    monkeypatch.delattr(serialising, "serialise")
    with serialising.serialising(*request, aside=True) as result:
        assert result() == files


def test_a_child_that_fails_changes_nothing(request_and_files, monkeypatch):
    request, files = request_and_files
    monkeypatch.setattr(serialising, "_CHILD", "raise MemoryError")
    with serialising.serialising(*request, aside=True) as result:
        assert result() == files
