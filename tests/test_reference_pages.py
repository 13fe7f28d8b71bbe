"""The generated pages of docs/reference/ are current."""

from pathlib import Path

import pytest

from tests.support.reference_pages import PAGES

FOLDER = Path(__file__).resolve().parents[1] / "docs" / "reference"


@pytest.mark.parametrize("name", PAGES)
def test_the_page_is_current(name, request):
    file, text = FOLDER / f"{name}.md", PAGES[name]()
    if request.config.getoption("--update-snapshots"):
        file.write_text(text, encoding="utf-8")
    assert file.read_text(encoding="utf-8") == text, "run this test with --update-snapshots"
