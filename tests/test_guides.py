"""The README and the guides run as they are written."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

import attnc
from attnc.cli import main
from attnc.frontend.families.reader import stdlib_families
from tests.support import adapters, towers
from tests.support.builder import exported
from tests.support.built import change_json
from tests.support.tiny import tiny

ROOT = Path(__file__).resolve().parents[1]
README = (ROOT / "README.md").read_text(encoding="utf-8")
GUIDES = re.findall(r"(?m)^\| \[.*?\]\((docs/[\w-]+\.md)\)", README)
SMOLLM2, QWEN = "HuggingFaceTB/SmolLM2-135M-Instruct", "Qwen/Qwen3.5-0.8B"


def seeing_qwen(path):
    """With room for an image of the least size that `init` assumes."""
    shutil.copytree(towers.seeing("qwen3_5").folder, path)
    room = {"max_position_embeddings": 8192}
    change_json(path / "config.json", lambda config: config["text_config"].update(room))


# What a page expects its reader to have. A folder comes before the hub model of the same name.
BELONGINGS = {
    SMOLLM2: lambda path: shutil.copytree(tiny("llama").folder, path),
    QWEN: seeing_qwen,
    "old-model": lambda path: shutil.copytree(exported("llama"), path),
    "./tuned": lambda path: adapters.tuned("llama", path),
    "mine.txt": lambda path: shutil.copy(ROOT / "LICENSE", path),
    "photo.jpg": lambda path: towers.picture(path, 96, 64),
}


def run_commands(block, capsys):
    """Each must exit as its comment says. After a `$`, it must also print the lines under it."""
    prompted = block.startswith("$ ")
    pattern = r"^\$ (.*)\n((?:[^$].*\n)*)" if prompted else r"^(.+)\n()"
    for command, shown in re.findall(pattern, block, re.MULTILINE):
        if "# needs " in command or command.startswith("sh scripts/setup"):
            continue
        program, *arguments = shlex.split(command, comments=True)
        assert program == "attnc", command
        with pytest.raises(SystemExit) as exit:
            main(arguments)
        printed = capsys.readouterr()
        assert exit.value.code == command.endswith("# exits 1"), (command, printed)
        assert all(line in printed.out for line in shown.splitlines()), (command, printed)


def apply_diff(block):
    header, old, new = block.splitlines()
    file = Path(header.removeprefix("--- "))
    assert old[1:] in file.read_text()
    file.write_text(file.read_text().replace(old[1:], new[1:]))


def save_spec(block):
    """A block that names its file in a first comment is added to it. Another must plan."""
    if block.startswith("# "):
        with Path(block.split()[1]).open("a") as file:
            file.write(block)
    else:
        Path("shown.kv").write_text(block)
        assert attnc.explain("shown.kv").data["groups"]


def follow(page, capsys, belongings=BELONGINGS):
    text = (ROOT / page).read_text(encoding="utf-8")
    for name, make in belongings.items():
        if name in text:
            make(Path(name).absolute())
    blocks, names = re.findall(r"(?ms)^```(\w*)\n(.*?)^```$", text), {}
    assert blocks
    for kind, block in blocks:
        if kind in ("sh", "console"):
            run_commands(block, capsys)
        elif kind == "python":
            exec(block, names)
        elif kind == "diff":
            apply_diff(block)
        elif kind == "kv":
            save_spec(block)
        else:  # output, a fragment, or what .ci/transformers-js and .ci/packaging cover
            assert kind in ("", "js", "yaml")


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_readme_lists_every_page():
    pages = {page.relative_to(ROOT).as_posix() for page in ROOT.glob("docs/**/*.md")}
    assert {page for page in pages if f"({page})" not in README} == {"docs/architecture.md"}
    assert {page for page in pages if page.count("/") == 1} == {*GUIDES, "docs/architecture.md"}


@pytest.mark.parametrize("page", sorted({*GUIDES} - {"docs/adding-a-model.md"}))
def test_a_guide_on_tiny_checkpoints(page, capsys):
    follow(page, capsys)


def test_adding_a_model(capsys):
    follow("docs/adding-a-model.md", capsys)
    assert Path("tiny-onnx/model.onnx").is_file()
    assert "left out" not in Path("generated.kv").read_text()
    assert "exaone4" not in stdlib_families()


@pytest.mark.hub
@pytest.mark.matrix
def test_the_readme_on_real_weights(capsys):
    follow("README.md", capsys, belongings={})
