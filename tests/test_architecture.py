"""The rules of docs/architecture.md, and the public surface."""

import ast
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer.main

import attnc
from attnc.cli import app
from attnc.resources import SPECS

ROOT = Path(__file__).parents[1]
PACKAGE = Path(attnc.__file__).parent
SOURCES = {path.relative_to(PACKAGE): path.read_text() for path in PACKAGE.rglob("*.py")}
FAMILIES = r"gemma|llama|mistral|qwen|\bphi-?\d|gpt-?2|smollm"


def imports(text):
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


def importers(*libraries):
    return {
        path.parts[0]
        for path, text in SOURCES.items()
        if any(name.split(".")[0] in libraries for name in imports(text))
    }


def test_each_heavy_library_has_one_home():
    assert importers("onnx", "onnx_ir") == {"emission"}
    assert importers("onnxruntime", "onnxruntime_genai") <= {"runtime"}
    assert importers("torch", "transformers") <= {"verification"}


def test_no_model_family_is_named():
    assert [path for path, text in SOURCES.items() if re.search(FAMILIES, text, re.I)] == []


@pytest.mark.parametrize("command", ["explain", "check"])
def test_planning_imports_nothing_heavy(command):
    spec = SPECS / "gemma4.kv"
    arguments = [sys.executable, "-X", "importtime", "-m", "attnc", command, spec]
    log = subprocess.run(arguments, capture_output=True, text=True, check=True).stderr
    loaded = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "lark" in loaded
    heavy = {"onnx", "onnx_ir", "onnxruntime", "torch", "huggingface_hub", "jinja2", "rich"}
    assert not loaded & heavy


def test_the_public_api(snapshot):
    """A promise: a line of this snapshot may be added or extended, never taken away."""

    def described(name, thing):
        if not callable(thing) or (inspect.isclass(thing) and thing is not attnc.Driver):
            return name
        parameters = inspect.signature(thing).parameters.values()
        bare = (p.replace(annotation=p.empty) for p in parameters)
        return re.sub(r"<function (\w+) at \w+>", r"\1", f"{name}{inspect.Signature(bare)}")

    lines = []
    for name in attnc.__all__:
        thing = getattr(attnc, name)
        assert name == "__version__" or thing.__doc__
        lines.append(described(name, thing))
        if inspect.isclass(thing):
            members = {**getattr(thing, "__annotations__", {}), **vars(thing)}
            public = sorted(member for member in members if not member.startswith("_"))
            lines += [f"  .{described(m, vars(thing).get(m))}" for m in public]
    snapshot("\n".join(lines))


def test_the_commands_and_flags(snapshot):
    """The same promise, for the command line."""
    lines = []
    for name, command in typer.main.get_command(app).commands.items():
        assert f"attnc {name}" in command.help, "each command's help has an example"
        lines.append(" ".join([name, *("|".join(p.opts) for p in command.params)]))
    snapshot("\n".join(lines))


def test_the_api_page_lists_every_public_name():
    page = (ROOT / "docs/api.md").read_text()
    assert [name for name in attnc.__all__ if f"`{name}" not in page] == []


def test_the_api_page_has_a_working_example(monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.S)[1], {})
    assert "the external form works" in capsys.readouterr().out


def test_each_test_that_the_limits_page_names_exists():
    named = set(re.findall(r"`(test_\w+)`", (ROOT / "docs/limits.md").read_text()))
    sources = (path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    defined = {name for text in sources for name in re.findall(r"^def (test_\w+)", text, re.M)}
    assert named and named <= defined


def test_links_between_pages_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for link in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), f"{page.name} links to {link}"
