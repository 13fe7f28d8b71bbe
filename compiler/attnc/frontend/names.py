"""Checks that need no evaluation, so they reach unused functions and untaken branches too."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter

from attnc import limits
from attnc.diagnostics import AttncError, Diagnostic, did_you_mean, error, warning
from attnc.frontend.blocks import keywords
from attnc.frontend.builtins.registry import BUILTINS, CONSTANTS
from attnc.frontend.calls import Signature
from attnc.frontend.modules import Definition, File, defines_a_name, stdlib_exports
from attnc.frontend.values import Builtin
from attnc.options import advice, spelling
from attnc.syntax import tree

# These begin an expression, so a definition of one could never be used.
_RESERVED = {"if", "not", "fn", "let", "within", "in_f32", *CONSTANTS}
_FOREIGN = {"True": "true", "False": "false", "None": "none", "null": "none"}


@dataclass(frozen=True)
class Findings:
    errors: Sequence[AttncError]
    warnings: Sequence[Diagnostic]
    circular: Set[Definition]  # the definitions that depend on themselves


def check_names(files: Sequence[File]) -> Findings:
    """The spec is the last file."""
    errors: list[AttncError] = []
    circular: set[Definition] = set()
    for file in files:
        checker = _Checker(file, errors)
        checker.statements(is_spec=file is files[-1])
        circular |= checker.cycles()
    return Findings(errors, checker.unused_groups(), circular)


class _Checker:
    def __init__(self, file: File, errors: list[AttncError]) -> None:
        self._file = file
        self._errors = errors
        self._locals: Counter[str] = Counter()
        self._defining: list[str] = []
        self._fields: set[str] = set()
        self._uses: dict[Definition, dict[Definition, tree.Name]] = {}
        self._current: dict[Definition, tree.Name] = {}

    def statements(self, is_spec: bool) -> None:
        statements = [s for s in self._file.module.statements if not isinstance(s, tree.Import)]
        self._distinct(s.name for s in statements if defines_a_name(s))
        for keyword in ("model", "cache", "target"):
            blocks = self._file.module.blocks(keyword)
            self._once(block.name for block in blocks)
            if blocks and not is_spec:
                message = f"an imported file cannot have a `{keyword}` block"
                self._errors.append(error(message, blocks[0].name.span, "move it to the spec"))
        for statement in statements:
            self._current = self._uses[statement] = {}
            self._fields = set()
            if isinstance(statement, tree.Block):
                self._fields = {field.name.text for field in statement.fields}
                self._block(statement)
            else:
                self._visit(statement.value)

    def cycles(self) -> set[Definition]:
        """Imports have no cycles, so a cycle of definitions lies within one file."""
        circular: set[Definition] = set()
        while self._has_room():
            try:
                TopologicalSorter(self._uses).prepare()
                return circular
            except CycleError as found:
                cycle: list[Definition] = found.args[1][::-1]
            path = " -> ".join(definition.name.text for definition in cycle[:12])
            hint = "there is no recursion; use `fold` to repeat a step"
            if len(cycle) == 2 and cycle[0].keyword != "fn":
                hint = "a file's own name hides an imported one; rename this definition"
            span = self._uses[cycle[0]][cycle[1]].span
            message = f"`{cycle[0].name.text}` depends on itself: {path}"
            self._errors.append(error(message, span, hint))
            circular.update(cycle)
            self._uses.update({definition: {} for definition in cycle})
        return circular

    def unused_groups(self) -> list[Diagnostic]:
        used = {definition for uses in self._uses.values() for definition in uses}
        return [
            warning(f"no layer uses group `{b.name.text}`", b.name.span, "put it in `layers`")
            for b in self._file.module.blocks("attention")
            if b not in used
        ]

    def _has_room(self) -> bool:
        return len(self._errors) <= limits.MISTAKES

    def _block(self, block: tree.Block) -> None:
        known = keywords.FIELDS[block.keyword]
        self._once(field.name for field in block.fields)
        written = {field.name.text for field in block.fields}
        for field in block.fields:
            name = field.name.text
            if name in known:
                self._visit(keywords.field_value(field))
            elif self._has_room():
                owner = next((b for b, fields in keywords.FIELDS.items() if name in fields), None)
                near = did_you_mean(name, known)
                hint = f"it belongs in `{owner}`" if owner else near
                hint = hint or f"its fields are {', '.join(known)}"
                message = f"`{block.keyword}` has no field `{name}`"
                self._errors.append(error(message, field.name.span, hint))
                written.update(meant for meant in known if near and f"`{meant}`" in near)
        for name, example in keywords.REQUIRED.get(block.keyword, {}).items():
            if name not in written:
                message = f"this `{block.keyword}` block lacks `{name}`"
                hint = f"add a line like `{name} = {example}`"
                self._errors.append(error(message, block.name.span, hint))

    def _visit(self, node: tree.Node) -> None:
        match node:
            case tree.Name():
                self._use(node)
            case tree.Member():
                self._visit(node.owner)
            case tree.Call():
                self._call(node)
            case tree.Comprehension():
                self._visit(node.over)
                self._distinct([node.name])
                with self._scope() as bound:
                    self._bind(node.name, bound)
                    self._visit(node.item)
                    if node.condition:
                        self._visit(node.condition)
            case tree.Function():
                self._distinct(parameter.name for parameter in node.parameters)
                with self._scope() as bound:
                    for parameter in node.parameters:
                        if parameter.default:
                            self._visit(parameter.default)
                        self._bind(parameter.name, bound)
                    self._visit(node.result)
            case tree.Body():
                with self._scope() as bound:
                    for line in node.lines:
                        if isinstance(line, tree.Check):
                            self._visit(line)
                            continue
                        self._distinct([line.name])
                        self._defining.append(line.name.text)
                        self._visit(line.value)
                        self._defining.pop()
                        self._bind(line.name, bound)
                    self._visit(node.result)
            case _:
                for child in tree.children(node):
                    self._visit(child)

    @contextmanager
    def _scope(self) -> Iterator[list[str]]:
        bound: list[str] = []
        yield bound
        self._locals.subtract(bound)

    def _bind(self, name: tree.Name, bound: list[str]) -> None:
        bound.append(name.text)
        self._locals[name.text] += 1

    def _call(self, call: tree.Call) -> None:
        if isinstance(call.function, tree.Name):
            self._use(call.function, called=True)
        else:
            self._visit(call.function)
        function: object = None
        if isinstance(call.function, tree.Name) and not self._locals[name := call.function.text]:
            files = self._file.resolve(name)
            function = BUILTINS.get(name)
            if files:
                function = getattr(files[0].definitions[name], "value", None)
            if isinstance(function, Builtin | tree.Function) and self._has_room():
                try:
                    Signature.of(name, function).bind([a.name for a in call.arguments], call.span)
                except AttncError as mistake:
                    self._errors.append(mistake)
        for argument in call.arguments:
            asks = function is BUILTINS["supports"]
            self._visit(
                keywords.quote(argument.value, keywords.CAPABILITIES) if asks else argument.value
            )

    def _use(self, name: tree.Name, called: bool = False) -> None:
        if self._locals[name.text]:
            return
        files = self._file.resolve(name.text)
        if files == (self._file,):
            self._current.setdefault(self._file.definitions[name.text], name)
        elif len(files) > 1:
            message = f"`{name.text}` is defined in both {files[0].name} and {files[1].name}"
            self._errors.append(error(message, name.span, "rename one, or drop an import"))
        elif isinstance(name, keywords.PerhapsKeyword) and name.keywords.has(name.text):
            return
        elif not files and name.text not in BUILTINS and self._has_room():
            self._errors.append(self._unknown(name, called))

    def _unknown(self, name: tree.Name, called: bool) -> AttncError:
        text = name.text
        known = {*self._file.visible(), *BUILTINS, *+self._locals}
        if isinstance(name, keywords.PerhapsKeyword):
            hint = advice(spelling(text), name.keywords.choices)
            return error(f"unknown {name.keywords.what} `{text}`", name.span, hint)
        return error(f"unknown name `{text}`", name.span, self._advice(text, known, called))

    def _advice(self, text: str, known: set[str], called: bool) -> str | None:
        if text in self._defining:
            return "a definition cannot use itself; use `fold` to repeat a step"
        if text in self._fields:
            return "a field cannot read another; name the value with `let`, and use that in both"
        if text in _FOREIGN:
            return f"write `{_FOREIGN[text]}`"
        if any(text in file.definitions for file in self._file.imports):
            return "a name that starts with `_` is private to its file"
        if module := stdlib_exports().get(text):
            return f"add `import {module}`"
        if keywords.is_keyword(text) and not called:
            return f'outside its own field, a word needs quotes: "{text}"'
        return did_you_mean(text, known)

    def _distinct(self, names: Iterable[tree.Name]) -> None:
        names = list(names)
        self._once(names)
        for name in names:
            if name.text in _RESERVED:
                message = f"`{name.text}` has a meaning in every expression, so it cannot be a name"
                self._errors.append(error(message, name.span))

    def _once(self, names: Iterable[tree.Name]) -> None:
        seen: dict[str, tree.Name] = {}
        for name in names:
            first = seen.setdefault(name.text, name)
            if first is not name and self._has_room():
                note = f"the first is on line {first.span.line}"
                self._errors.append(
                    error(f"`{name.text}` is defined twice", name.span, None, [note])
                )
