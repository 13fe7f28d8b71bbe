"""The rules of docs/architecture.md, and the public surface."""

import ast
import inspect
import re
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest
import typer.main

import attnc
from attnc.backends.registry import BACKENDS
from attnc.cli import app
from attnc.options import PROVIDERS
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


# A package may import only those on earlier lines. Single modules at the top come before them all.
ORDER = [
    ["syntax", "targets", "prompts"],
    ["ir", "backends"],
    ["frontend", "planning"],
    ["lowering"],
    ["emission", "checkpoints"],
    ["reports"],
    ["output", "locking", "runtime"],
    ["verification"],
    ["benchmark"],
    ["commands"],
    ["cli"],
]
MAY_NAME_PROVIDERS = ("backends/", "targets/", "options.py", "runtime/genai_session.py")
MODULES = {
    ".".join(["attnc", *path.with_suffix("").parts]).removesuffix(".__init__"): text
    for path, text in SOURCES.items()
}


def own_imports(text):
    """The attnc modules that a source imports, inside functions and for type checking too."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("attnc"):
            named = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in named)


def test_packages_import_in_one_direction():
    rank = {package: index for index, line in enumerate(ORDER) for package in line}
    assert {path.parts[0] for path in SOURCES if len(path.parts) > 1} == set(rank)
    backwards = [
        (module, imported)
        for module, text in MODULES.items()
        if module not in ("attnc", "attnc.__main__")
        for imported in own_imports(text)
        if (own := module.split(".")[1]) != (other := imported.split(".")[1]) and other in rank
        if rank[other] >= rank.get(own, -1)
    ]
    assert backwards == []


def test_there_is_no_import_cycle():
    graph = {module: set(own_imports(text)) for module, text in MODULES.items()}
    assert len(list(TopologicalSorter(graph).static_order())) == len(MODULES)


def test_no_test_module_imports_another():
    """What tests share belongs in tests/support/."""
    found = [
        f"{path.relative_to(ROOT)}:{node.lineno}"
        for path in ROOT.glob("tests/**/*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Import | ast.ImportFrom)
        if re.search(r"\btest_", ast.unparse(node))
    ]
    assert found == []


def test_only_the_backends_know_the_providers():
    """Help and messages may mention one. No value may be one, and no name may hold one."""
    spellings = {*PROVIDERS, *(backend.execution_provider for backend in BACKENDS.values())}
    devices = {name for name, backend in BACKENDS.items() if backend.separate_device}
    found = [
        f"{path}:{node.lineno}"
        for path, text in SOURCES.items()
        if not path.as_posix().startswith(MAY_NAME_PROVIDERS)
        for node in ast.walk(ast.parse(text))
        if (isinstance(node, ast.Constant) and node.value in spellings)
        or devices & {*getattr(node, "id", getattr(node, "attr", "")).lower().split("_")}
    ]
    assert found == []


def test_each_heavy_library_is_imported_only_where_it_belongs():
    assert importers("onnx", "onnx_ir") == {"emission", "reports", "runtime"}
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
    page = (ROOT / "docs/reference/api.md").read_text()
    assert [name for name in attnc.__all__ if f"`{name}" not in page] == []


def test_the_api_page_has_a_working_example(monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    page = (ROOT / "docs/reference/api.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], {})
    assert "the external form works" in capsys.readouterr().out


def test_each_test_in_the_list_of_faults_exists():
    named = set(re.findall(r"`(test_\w+)`", (ROOT / "tests/FAULTS.md").read_text()))
    sources = (path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    defined = {name for text in sources for name in re.findall(r"^def (test_\w+)", text, re.M)}
    assert named and named <= defined


def test_links_between_pages_lead_somewhere():
    patterns = "*.md", "docs/**/*.md", "tests/*.md", "compiler/**/*.md"
    for page in (page for pattern in patterns for page in ROOT.glob(pattern)):
        prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"))
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name} links to {file}"
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8").lower())
                slugs = [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
                assert anchor in slugs, f"{page.name} links to {file}#{anchor}"
