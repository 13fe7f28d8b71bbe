"""Runs a family's `init_MODELTYPE` function on a config."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from attnc.diagnostics import Span, did_you_mean, error, raise_together
from attnc.frontend.blocks import keywords
from attnc.frontend.blocks.fields import Mistakes
from attnc.frontend.blocks.model import read_model
from attnc.frontend.blocks.settings import read_target
from attnc.frontend.calls import Call, Signature
from attnc.frontend.definitions import Definitions
from attnc.frontend.families.config import Config
from attnc.frontend.families.methods import Absent, config_value
from attnc.frontend.families.writer import Writer
from attnc.frontend.kinds import FUNCTION, TEXT, Given, instance, kind, optional
from attnc.frontend.modules import CONFIG_MODULE, File, read_files, stdlib_modules
from attnc.frontend.names import check_names
from attnc.frontend.values import Builtin, Closure, Context, Function, Record, Scope, Value
from attnc.ir.model import Model
from attnc.syntax import tree
from attnc.targets.table import NEWEST
from attnc.textfiles import read_text

PREFIX = "init_"

_NAME = kind("a name", lambda v: isinstance(v, str) and v.isascii() and v.isidentifier())
_BLOCKS = [keyword for keyword in keywords.FIELDS if keyword not in ("model", "cache", "target")]


@cache
def stdlib_families() -> Mapping[str, Path]:
    """The file of each `model_type`. A search of the text spares parsing them all."""
    return {
        model_type: path
        for path in stdlib_modules().values()
        for model_type in re.findall(rf"^fn {PREFIX}(\w+)\(", read_text(path), re.MULTILINE)
    }


def family_files(path: Path) -> tuple[File, ...]:
    """A family's file, last, after all that it imports."""
    shipped = path in stdlib_modules().values()
    files = _stdlib_files(path) if shipped else read_files(path, readers=True)
    if not any(map(_is_config_module, files)):
        raise error(f"`{path}` reads no config", hint=f"it needs `import {CONFIG_MODULE}`")
    return files


@cache
def _stdlib_files(path: Path) -> tuple[File, ...]:
    return read_files(path, in_stdlib=True, readers=True)


def _is_config_module(file: File) -> bool:
    return file.in_stdlib and file.name == f"{CONFIG_MODULE.replace('.', '/')}.kv"


@dataclass(frozen=True)
class Description:
    """What a family makes of a config: the `model` block's fields, and the model."""

    title: str
    fields: Mapping[str, Given]
    model: Model


class Reader(Definitions):
    """An evaluator that tells a `Writer` how each value was made."""

    def __init__(self, files: Sequence[File]) -> None:
        if not files[-1].in_stdlib:
            raise_together(check_names(files).errors)
        super().__init__(files, set(), {}, shrink=False)
        self.writer = Writer()
        self.files = files
        self._frames: list[tuple[tree.Node | None, list[Value]]] = [(None, [])]
        self._common = next(filter(_is_config_module, files))
        self._methods = {word: Builtin(word, None, {}, self._block) for word in _BLOCKS}
        self._methods["define"] = Builtin(
            "define", ("name", "value", "comment"), {"comment": None}, self._let
        )
        self._aim(self)

    def describe(self, function: str, config: Config) -> Description:
        name = self.files[-1].definitions[function].name
        result = self._run_top_level(self.files[-1], function, config)
        members = instance("a record", Record).take(result, f"the result of `{function}`").members
        fields = {field: Given(value, name.span) for field, value in members.items()}
        title = TEXT.take(fields.pop("title", Given("", name.span)), "`title`")
        _check_fields("model", fields, name.span)
        spec = File(
            tree.Module(name.span, (_as_block("model", "model", fields, name.span),)), False, (), {}
        )
        plain = Definitions(self.files, set(), {}, shrink=False)  # tracing has nothing to write
        self._aim(plain)
        model = read_model(plain, spec, Path(), {})[0]
        stops = [t for t in (*model.stop_tokens, *config.stop_tokens()) if t < model.vocab]
        fields["stop_tokens"] = Given(tuple(dict.fromkeys(stops)) or None, name.span)
        taken = {encoder.token for encoder in model.encoders}
        refused = [t for t in config.placeholders() if t not in taken and t < model.vocab]
        fields.setdefault("placeholders", Given(tuple(sorted(set(refused))) or None, name.span))
        return Description(title, fields, model)

    def common(self, function: str, config: Config) -> Given:
        """Call a function of `std.config`."""
        return self._run_top_level(self._common, function, config)

    def given(self, node: tree.Node, scope: Scope) -> Given:
        parent, siblings = self._frames[-1]
        operands: list[Value] = []
        self._frames.append((node, operands))
        try:
            given = super().given(node, scope)
        finally:
            self._frames.pop()
        if isinstance(given.value, Absent) and not _passes_on(parent, node):
            raise given.value.refusal
        if isinstance(node, tree.Unary | tree.Binary):
            self.writer.operation(given.value, node.operator, operands)
        siblings.append(given.value)
        return given

    def top_level(self, file: File, name: tree.Name) -> Value:
        self._frames.append((None, []))
        try:
            value = super().top_level(file, name)
        finally:
            self._frames.pop()
        hidden = file is self._common or file.module.is_for_reader(file.definitions[name.text])
        if not (hidden or name.text.startswith("_")):
            self.writer.name(value, name.text, file)
        return value

    def _invoke(
        self,
        function: Function,
        names: Sequence[tree.Name | None],
        arguments: Sequence[Given],
        span: Span,
    ) -> Value:
        signature = Signature.of(
            function.name, function if isinstance(function, Builtin) else function.node
        )
        bound = dict(zip(signature.bind(names, span), arguments, strict=True))
        for name, given in list(bound.items()):
            if isinstance(given.value, Absent):
                if name not in signature.optional:
                    raise given.value.refusal
                del bound[name]
        named = [tree.Name(given.span, name) for name, given in bound.items()]
        self._frames.append((None, []))
        try:
            value = super()._invoke(function, named, list(bound.values()), span)
        finally:
            self._frames.pop()
        by_items = isinstance(function, Builtin) and isinstance(value, tuple | Record)
        if not by_items and self.context == Context() and self.writer.knows(function):
            self.writer.call(value, function, self._stated(function, signature, bound))
        return value

    def _stated(
        self, function: Function, signature: Signature, bound: Mapping[str, Given]
    ) -> dict[str | None, Value]:
        """The arguments that differ from their defaults, and flags that the reader spells out."""
        defaults: dict[str, Value] = {}
        if isinstance(function, Closure):
            scope = function.scope
            for parameter in function.node.parameters:
                name = parameter.name.text
                if parameter.default:
                    defaults[name] = self.given(parameter.default, scope).value
                scope = scope.with_name(
                    name, bound[name].value if name in bound else defaults[name]
                )
        else:
            defaults |= function.defaults
        alone = len(signature.parameters or ()) == 1
        return {
            None if alone else name: value
            for name, (value, span) in bound.items()
            if name not in defaults
            or not _same(value, defaults[name])
            or span.source.text[span.start : span.end] in ("true", "false")
        }

    def _run_top_level(self, file: File, name: str, config: Config) -> Given:
        at = file.definitions[name].name
        function = FUNCTION.take(Given(self.top_level(file, at), at.span), f"`{name}`")
        value = self.apply(function, [config_value(config, self._methods)], at.span)
        if isinstance(value, Absent):
            raise value.refusal
        return Given(value, at.span)

    def _block(self, call: Call) -> Value:
        if "name" not in call.given:
            raise error(f"this call of `{call.name}` lacks `name`", call.span)
        name = call.get("name", _NAME)
        fields = {field: given for field, given in call.given.items() if field != "name"}
        _check_fields(call.name, fields, call.span)
        value = self._evaluate(self.files[-1], _as_block(call.name, name, fields, call.span))
        self.writer.block(value, call.name, name, fields)
        return value

    def _let(self, call: Call) -> Value:
        given = call.given["value"]
        self.writer.let(call.get("name", _NAME), given, call.get("comment", optional(TEXT)))
        return given.value

    def _aim(self, evaluator: Definitions) -> None:
        """At the target that `init` writes."""
        evaluator.aim(read_target(evaluator, self._common, {"ort": str(NEWEST)}, Mistakes())[0])


def _passes_on(parent: tree.Node | None, node: tree.Node) -> bool:
    """Whether the parent only hands the node's value on, so that it may be an absent key."""
    if isinstance(parent, tree.Choice):
        return node is not parent.condition
    if isinstance(parent, tree.Call):
        return node is not parent.function
    return parent is None or isinstance(parent, tree.Body | tree.Parenthesised)


def _same(one: Value, other: Value) -> bool:
    return one == other and isinstance(one, bool) == isinstance(other, bool)


def _check_fields(keyword: str, fields: Mapping[str, Given], span: Span) -> None:
    known = keywords.FIELDS[keyword]
    for name, given in fields.items():
        if name not in known:
            raise error(f"`{keyword}` has no field `{name}`", given.span, did_you_mean(name, known))
    for name in keywords.REQUIRED.get(keyword, ()):
        if name not in fields:
            raise error(f"this `{keyword}` lacks `{name}`", span)


def _as_block(keyword: str, name: str, fields: Mapping[str, Given], span: Span) -> tree.Block:
    """A block whose fields are values already."""
    return tree.Block(
        span,
        keyword,
        tree.Name(span, name),
        tuple(
            tree.Field(at, tree.Name(at, field), tree.Literal(at, value))  # type: ignore[arg-type]
            for field, (value, at) in fields.items()
        ),
    )
