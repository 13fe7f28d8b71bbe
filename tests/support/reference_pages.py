"""Writes the pages of docs/reference/ that the code already states."""

import ast
import importlib
import inspect
import itertools
import re
from collections import Counter
from pathlib import Path

import typer.main

import attnc
from attnc.backends.registry import BACKENDS
from attnc.cli import app
from attnc.frontend.families.reader import PREFIX, stdlib_families
from attnc.frontend.modules import read_files, read_source, stdlib_modules
from attnc.lowering import pipeline
from attnc.lowering.attention import groups
from attnc.resources import SPECS
from attnc.syntax import tree
from attnc.syntax.parser import parse
from tests.support import capability_page

_SHARED_FLAG = 5  # commands that take a flag, from which it is listed once


def stdlib():
    families = {path.stem for path in stdlib_families().values()}
    paths = sorted(stdlib_modules().values(), key=lambda path: path.stem in families)
    return _page(
        "The stdlib",
        "stdlib/",
        "`import std.NAME` gives a file's names. These signatures are a promise: a later release "
        "may add arguments at the end, with defaults that keep the meaning. Names after `reader:` "
        "are for other files' readers of `config.json`.",
        *filter(None, map(_module, paths)),
    )


def families():
    ready = {spec: _family_of(spec) for spec in sorted(SPECS.glob("*.kv"))}
    rows = [
        (
            re.split(r"[:.](?:\s|$)|, (?:which|with|in) ", _summary(read_source(path).text))[0],
            f"`std.{path.stem}`",
            _listed(name for name, _ in types),
            _listed(spec.name for spec, family in ready.items() if family == path.stem),
        )
        for path, types in itertools.groupby(stdlib_families().items(), key=lambda item: item[1])
    ]
    return _page(
        "Model families",
        "stdlib/ and specs/",
        f"`attnc init` reads these {len(stdlib_families())} values of `model_type`. A command "
        "finds a ready spec by its name alone.",
        _table(["Family", "File", "`model_type`", "Ready specs"], rows),
    )


def commands():
    group = typer.main.get_command(app).commands
    flags = {name: [_flag(p) for p in c.params if not p.hidden] for name, c in group.items()}
    counts = Counter(row for rows in flags.values() for row in rows)
    shared = [row for row, count in counts.items() if count >= _SHARED_FLAG]
    sections = []
    for name, command in group.items():
        own = [row for row in flags[name] if row not in shared]
        about, _, example = inspect.cleandoc(command.help).partition("Example: ")
        more = " It takes the [overrides](#overrides)." * (len(own) < len(flags[name]))
        parts = [f"## {name}", " ".join(about.split()) + more]
        parts += [f"    {example}"] if example else []
        sections.append("\n\n".join([*parts, _table(["Argument", "Meaning"], own)]))
    return _page(
        "Commands",
        "compiler/attnc/cli/",
        "A command exits with 0 when it is done, 1 when it refuses or a check fails, and 2 on "
        "wrong usage. Results go to standard output, and diagnostics to standard error. "
        "`NO_COLOR` turns colour off, and `attnc --install-completion` sets up the shell.",
        *sections,
        "## Overrides\n\nThese replace what the spec says.",
        _table(["Flag", "Meaning"], shared),
    )


def optimisations():
    rules = [
        (f"`{rule.name}`", _providers_of(rule), rule.benefit)
        for rule in (*pipeline.RULES, *groups.RULES)
    ]
    decisions = dict(_decisions())
    assert {*decisions, *(name.strip("`") for name, *_ in rules)} == {*pipeline.NAMES}
    return _page(
        "Optimisations",
        "compiler/attnc/lowering/ and planning/",
        "Each is a named decision in the plan. `attnc explain --verbose` says whether it is on and "
        "why. `--without NAME` switches it off, for debugging: the names may change.",
        _table(["Name", "What it does"], [(f"`{n}`", text) for n, text in decisions.items()]),
        "Each provider has its own rules. Those that need contrib operators follow `--contrib`, "
        "except where no standard operator does the work.",
        _table(["Rule", "For", "What it does"], rules),
    )


PAGES = {
    "stdlib": stdlib,
    "families": families,
    "commands": commands,
    "optimisations": optimisations,
    "capabilities": capability_page.page,
}


def _providers_of(rule):
    return ", ".join(backend.label for backend in BACKENDS.values() if rule.name in backend.rules)


def _decisions():
    """The name and the benefit in each call of `decide` that is not a rule's."""
    root = Path(attnc.__file__).parent
    for path in sorted([*root.glob("lowering/**/*.py"), *root.glob("planning/**/*.py")]):
        module = ".".join(path.relative_to(root.parent).with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            is_call = isinstance(node, ast.Call) and ast.unparse(node.func) == "decide"
            if is_call and isinstance(node.args[1], ast.Name):
                names = vars(importlib.import_module(module))
                yield [eval(ast.unparse(argument), names) for argument in node.args[1:3]]


def _page(title, source, *parts):
    note = (
        f"<!-- Generated from {source}. To refresh it, run\n"
        "     pytest tests/test_reference_pages.py --update-snapshots -->"
    )
    return "\n\n".join([f"# {title}", note, *parts]) + "\n"


def _module(path):
    module = parse(read_source(path))
    lines = {False: [], True: []}
    for statement in module.statements:
        if isinstance(statement, tree.Definition):
            comment, for_reader = _comment(statement), module.is_for_reader(statement)
            hidden = statement.name.text.startswith(("_", PREFIX)) or (for_reader and not comment)
            if not hidden:
                lines[for_reader] += [*comment, _signature(statement)]
    listed = "\n".join([*lines[False], *(["reader:", *lines[True]] if lines[True] else [])])
    return listed and f"## std.{path.stem}\n\n{_summary(module.source.text)}\n\n```\n{listed}\n```"


def _summary(text):
    """The comment that opens a file."""
    return " ".join(re.sub(r"(?m)^#", "", text.partition("\nkv ")[0]).split())


def _comment(definition):
    above = definition.span.source.text[: definition.span.start].splitlines()
    return [*itertools.takewhile(lambda line: line.startswith("#"), reversed(above))][::-1]


def _signature(definition):
    if not isinstance(definition.value, tree.Function):
        return definition.name.text
    text, line = definition.span.source.text, f"{definition.name.text}("
    lines = []
    for parameter in definition.value.parameters:
        written = " ".join(text[parameter.span.start : parameter.span.end].split())
        if len(line) + len(written) >= 100:
            lines.append(line.rstrip())
            line = "  "
        line += f"{written}, "
    return "\n".join([*lines, line.removesuffix(", ") + ")"])


def _family_of(spec):
    """The file that defines what a ready spec's `decoder` calls."""
    file = read_files(spec)[-1]
    (model,) = file.module.blocks("model")
    call = next(field.value for field in model.fields if field.name.text == "decoder")
    return file.resolve(call.function.text)[0].name.removeprefix("std/").removesuffix(".kv")


def _flag(parameter):
    if parameter.param_type_name == "argument":
        return f"`{parameter.metavar or parameter.name.upper()}`", parameter.help or ""
    names = ", ".join([*parameter.opts, *parameter.secondary_opts])
    value = "" if parameter.is_flag else f" {parameter.metavar or parameter.name.upper()}"
    stated = parameter.show_default and not parameter.is_flag and parameter.default is not None
    return f"`{names}{value}`", parameter.help + f" Default: {parameter.default}." * bool(stated)


def _listed(names):
    return ", ".join(f"`{name}`" for name in names)


def _table(heading, rows):
    lines = [heading, ["---"] * len(heading), *rows]
    escaped = ([re.sub(r"([|<])", r"\\\1", cell) for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in escaped)
