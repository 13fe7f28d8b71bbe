"""Template expressions that genai's engine lacks or gets wrong, in terms that it gets right.

That engine has no `in` for strings, and its older releases have one null for None and undefined.
Each rewrite keeps its meaning in Jinja, so one template serves both.
"""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator
from typing import TypeVar

from jinja2 import nodes

from attnc.prompts.printer import Code, Printer, Rank

_Node = TypeVar("_Node", bound=nodes.Node)
_UNDEFINED = "attnc_undefined"  # never set

# What the engine has, and for each the counts of arguments and the keywords that it takes.
_FILTERS: dict[str, tuple[Collection[int], Collection[str]]] = {
    **dict.fromkeys(("count", "e", "escape", "int", "items", "last"), ((0,), ())),
    **dict.fromkeys(("length", "list", "lower", "unique"), ((0,), ())),
    "default": ((1, 2), ("boolean",)),
    "indent": ((1,), ("first",)),
    "map": ((0,), ("attribute", "default")),
}
_METHODS = {"append": (1,), "get": (1, 2), "items": (0,), "title": (0,)}
_METHODS |= dict.fromkeys(("strip", "lstrip", "rstrip", "split", "startswith", "endswith"), (1,))
_TESTS = {"boolean", "defined", "float", "integer", "mapping", "none", "string"}
_JSON_OPTIONS = ("indent", "separators", "sort_keys")
_TEXT_FILTERS = {"capitalize", "indent", "join", "replace", "safe", "string", "tojson", "trim"}
_TEXT_FILTERS |= {"upper"}
_FUNCTIONS_IT_LACKS = ("cycler", "dict", "lipsum")

_TEST_OPERATORS = {
    **dict.fromkeys(("eq", "equalto", "=="), "eq"),
    **dict.fromkeys(("ne", "!="), "ne"),
    **{"gt": "gt", "greaterthan": "gt", "ge": "gteq", "lt": "lt", "lessthan": "lt", "le": "lteq"},
    "in": "in",
}
_STRIPS = {"trim": "", "strip": "", "lstrip": ", True, False", "rstrip": ", False, True"}
_MAPPED = {"upper": "attnc_upper", "string": "attnc_text", "tojson": "attnc_json"}
_MAPPED |= {"trim": "attnc_strip"}
_FALSE_VALUES = (_UNDEFINED, "None", "False", "0", "''", "[]", "{}")


class Expressions(Printer):
    """`lacking` collects what has no rewrite, with its first line. That is printed as it is."""

    def __init__(self, tree: nodes.Template, given: Collection[str]) -> None:
        names = [*tree.find_all(nodes.Name)]
        bound = {name.name for name in names if name.ctx != "load"}
        self.free = {name.name for name in names} - bound - set(given)
        self.lacking: dict[str, int] = {}
        self.macros = {macro.name for macro in tree.find_all(nodes.Macro)}
        self._conditions = {id(node) for node in _conditions(tree)}

    def statement(self, node: nodes.Node) -> Iterator[str]:
        if isinstance(node, nodes.Output):
            yield from (f"{{{{- {self._as_text(part).text} }}}}" for part in node.nodes)
        else:
            yield from super().statement(node)

    def expression(self, node: nodes.Node) -> Code:
        code = self._rewritten(node)
        is_tested = id(node) in self._conditions and not isinstance(node, nodes.And | nodes.Or)
        return _truth(node, code) if is_tested else code

    def _as_text(self, node: nodes.Node) -> Code:
        return (
            self.expression(node) if self._is_text(node) else Code(f"attnc_text({self.text(node)})")
        )

    def _is_text(self, node: nodes.Node | None) -> bool:
        match node:
            case nodes.Const(value=str()) | nodes.TemplateData() | nodes.Concat():
                return True
            case nodes.Add():
                return self._is_text(node.left) or self._is_text(node.right)
            case nodes.CondExpr():
                return self._is_text(node.expr1) and self._is_text(node.expr2)
            case nodes.Call(node=nodes.Name(name=name)):
                return name in {*self.macros, "raise_exception", "strftime_now"}
        return isinstance(node, nodes.Filter) and node.name in _TEXT_FILTERS

    def _either(self, tested: nodes.Node, if_true: nodes.Node, if_false: nodes.Node) -> Code:
        truth = _truth(tested, Code(self.primary(tested))).text
        return Code(f"{self.primary(if_true)} if {truth} else {self.primary(if_false)}", Rank.LOOSE)

    def _rewritten(self, node: nodes.Node) -> Code:
        match node:
            case nodes.Call(node=nodes.Getattr(node=subject, attr=name)):
                return self._method(node, subject, name)
            case nodes.Filter(node=nodes.Node() as subject):
                return self._filter(node, subject)
            case nodes.Test():
                return self._test(node)
            case nodes.Not(node=nodes.Test() as test):
                return self._negated(test)
            case nodes.Compare():
                return self._comparison(node)
            case nodes.And() if id(node) not in self._conditions and not _is_boolean(node):
                return self._either(node.left, node.right, node.left)  # `and` gives only a boolean
            case nodes.Or() if id(node) not in self._conditions and _may_be_mapping(node.left):
                return self._either(node.left, node.left, node.right)
            case nodes.CondExpr(expr2=None):
                return super().expression(_changed(node, expr2=nodes.Name(_UNDEFINED, "load")))
            case nodes.Concat():
                parts = (self._as_text(part) for part in node.nodes)
                texts = (text if rank >= Rank.FILTER else f"({text})" for text, rank in parts)
                return Code(" ~ ".join(texts), Rank.LOOSE)
            case nodes.Div():
                left, right = self.primary(node.left), self.primary(node.right)
                return Code(f"({left} * 1.0) / {right}", Rank.PRODUCT)
            case nodes.Mod(left=nodes.Const(value=str())):
                return self._as_it_is(node, "formatting with `%`")
            case nodes.Call(node=nodes.Name(name=name)) if name in _FUNCTIONS_IT_LACKS:
                return self._as_it_is(node, f"`{name}()`")
        return super().expression(node)

    def _as_it_is(self, node: nodes.Node, what: str) -> Code:
        self.lacking.setdefault(what, node.lineno)
        return super().expression(node)

    def _method(self, node: nodes.Call, subject: nodes.Node, name: str) -> Code:
        match name, node.args, node.kwargs:
            case "startswith" | "endswith", [nodes.Tuple(items=[_, *_] as ends)], []:
                text = self.subject(subject)
                return Code(" or ".join(f"{text}.{name}({self.text(e)})" for e in ends), Rank.OR)
            case "split", [mark, nodes.Const(value=1)], []:
                parts = f"{self.subject(subject)}.split({self.text(mark)})"
                pair = f"[{parts}[0], {parts}[1:] | join({self.text(mark)})]"
                return Code(f"{pair} if {parts} | length > 1 else {parts}", Rank.LOOSE)
            case "join", [items], []:
                joined = f"{self.text(items, Rank.FILTER)} | join({self.text(subject)})"
                return Code(joined, Rank.FILTER)
            case "keys" | "values", [], []:
                pairs = f"{self.subject(subject)}.items()"
                return Code(f"{pairs} | map(attribute={int(name == 'values')}) | list", Rank.FILTER)
            case "get", [key], []:  # the engine's default is undefined
                return Code(f"{self.subject(subject)}.get({self.text(key)}, None)")
            case "lower", [], []:
                return Code(f"{self.primary(subject)} | lower", Rank.FILTER)
        if name == "cycle" or (len(node.args) in _METHODS.get(name, ()) and not node.kwargs):
            return super().expression(node)
        return self._on_text(node, subject, name) or self._as_it_is(node, f"`.{name}()`")

    def _on_text(
        self, node: nodes.Call | nodes.Filter, subject: nodes.Node, name: str
    ) -> Code | None:
        """What a string has both as a method and as a filter."""
        match name, node.args, node.kwargs:
            case _, [], [] if name in _STRIPS:
                return Code(f"attnc_strip({self.text(subject)}{_STRIPS[name]})")
            case "trim", [characters], []:
                return Code(f"{self.subject(subject)}.strip({self.text(characters)})")
            case "replace", [old, new], []:
                text = self._as_text(subject).text
                return Code(f"attnc_replace({text}, {self.text(old)}, {self.text(new)})")
            case "upper", [], []:
                return Code(f"attnc_upper({self.text(subject)})")
            case "capitalize", [], []:
                return Code(f"({self.primary(subject)} | lower).capitalize()")
            case "title", [], []:
                return Code(f"{self.subject(subject)}.title()")
        return None

    def _filter(self, node: nodes.Filter, subject: nodes.Node) -> Code:
        name = node.name
        match name, node.args, node.kwargs:
            case "first", [], []:
                return Code(f"({self.primary(subject)} | list)[0]")
            case "reverse", [], []:
                return Code(f"({self.primary(subject)} | list)[::-1]")
            case "d", _, _:
                return self._filter(_changed(node, name="default"), subject)
            case "length" | "count", [], [] if self._may_be_missing(subject):
                return Code(f"{self.primary(subject)} | default([]) | length", Rank.FILTER)
            case "string" | "safe", [], []:
                return self._as_text(subject)
            case "join", [] | [_], []:
                texts = f"{self.text(subject, Rank.FILTER)} | {_mapped('string')}"
                return Code(f"{texts} | join({self.arguments(node)})", Rank.FILTER)
            case "default", [other, nodes.Const(value=True)], []:
                return self._either(subject, subject, other)
            case "default", [other], [nodes.Keyword(key="boolean", value=nodes.Const(value=True))]:
                return self._either(subject, subject, other)
            case "dictsort", [], []:
                return Code(f"attnc_dictsort({self.text(subject)}) or attnc_result.value", Rank.OR)
            case "tojson", [], [*named]:
                given = {str(o.key): self.text(o.value) for o in filter(_changes_json, named)}
                if given.keys() <= {*_JSON_OPTIONS}:
                    options = "".join(f", attnc_{key}={value}" for key, value in given.items())
                    return Code(f"attnc_json({self.text(subject)}{options})")
            case "selectattr" | "rejectattr", [attribute, *test], []:
                if (steps := self._selection(name, f"{self.text(attribute)}, ", test)) is not None:
                    return Code(" | ".join([self.text(subject, Rank.FILTER), *steps]), Rank.FILTER)
            case "select" | "reject", [nodes.Const(value="in"), nodes.Name(name=items)], []:
                chosen = f"{name}('in' if attnc_jinja else 'attnc_in', {items})"
                return Code(f"{self.text(subject, Rank.FILTER)} | {chosen}", Rank.FILTER)
            case "select" | "reject", [*test], []:
                if (steps := self._selection(name, "", test)) is not None:
                    return Code(" | ".join([self.text(subject, Rank.FILTER), *steps]), Rank.FILTER)
            case "map", [nodes.Const(value=str(each))], [] if each in _MAPPED:
                mapped = _mapped(each)
                return Code(f"{self.text(subject, Rank.FILTER)} | {mapped}", Rank.FILTER)
            case "map", [nodes.Const(value="lower")], []:
                return super().expression(node)
        counts, keywords = _FILTERS.get(name, ((), ()))
        if len(node.args) in counts and all(pair.key in keywords for pair in node.kwargs):
            return super().expression(node)
        return self._on_text(node, subject, name) or self._as_it_is(node, f"this `| {name}`")

    def _selection(self, name: str, attribute: str, test: list[nodes.Expr]) -> list[str] | None:
        """The engine selects only by `equalto`, so a test becomes the values that pass or fail."""
        match test:
            case []:
                passing, values = False, [*_FALSE_VALUES]
            case [nodes.Const(value="defined" | "undefined" as word)]:
                passing, values = word == "undefined", [_UNDEFINED]
            case [nodes.Const(value="none" | "true" | "false" as word)]:
                passing, values = True, [word.capitalize()]
            case [nodes.Const(value="in"), nodes.List(items=items) | nodes.Tuple(items=items)]:
                passing, values = True, [*map(self.text, items)]
            case [nodes.Const(value="eq" | "equalto" | "==" | "ne" | "!=" as word), value]:
                passing, values = _TEST_OPERATORS[word] == "eq", [self.text(value)]
            case _:
                return None
        keeps = passing == name.startswith("select")
        if keeps and len(values) != 1:
            return None
        verb = ("select" if keeps else "reject") + ("attr" if attribute else "")
        return [f"{verb}({attribute}'equalto', {value})" for value in values]

    def _test(self, node: nodes.Test) -> Code:
        subject = self.primary(node.node)
        match node.name, node.args, node.node:
            case "defined", [], nodes.Name(name="tools" | "documents"):
                return Code("True")  # transformers passes None for them
            case "undefined", [], _:
                return self._negated(_changed(node, name="defined"))
            case "none", [], nodes.Name(name=name) if name in self.free:
                return Code(f"{subject} is defined and {subject} is none", Rank.AND)
            case "none", [], field if key := _key(field):
                holder = self.primary(field.node)  # type: ignore[attr-defined]
                present = f"{holder} is not mapping or {self.text(key)} in {holder}"
                return Code(f"{subject} is none and ({present})", Rank.AND)
            case (("true" | "false" as word), [], _):
                return Code(f"{subject} is boolean and {subject} == {word.title()}", Rank.AND)
            case "sameas", [nodes.Const(value=True | False | None as value)], _:
                return self._test(_changed(node, name=str(value).lower(), args=[]))
            case "sequence" | "iterable", [], _:
                known = f"{subject} is defined or {subject} is none"
                return Code(f"{subject} is iterable or not ({known})", Rank.OR)
            case "number", [], _:
                return Code(f"{subject} is number or {subject} is boolean", Rank.OR)
            case "odd" | "even", [], _:
                return Code(f"{subject} % 2 == {int(node.name == 'odd')}", Rank.COMPARISON)
            case "divisibleby", [divisor], _:
                return Code(f"{subject} % {self.primary(divisor)} == 0", Rank.COMPARISON)
            case name, [other], _ if name in _TEST_OPERATORS:
                return self._compared(node.node, _TEST_OPERATORS[name], other)
            case name, [], _ if name in _TESTS:
                return super().expression(node)
        return self._as_it_is(node, f"`is {node.name}`")

    def _negated(self, test: nodes.Test) -> Code:
        text, rank = self._test(test)
        return Code(f"not {text}" if rank >= Rank.NOT else f"not ({text})", Rank.NOT)

    def _comparison(self, node: nodes.Compare) -> Code:
        lefts = [node.expr, *(operand.expr for operand in node.ops)]
        links = [self._compared(a, b.op, b.expr) for a, b in zip(lefts, node.ops, strict=False)]
        if len(links) == 1:
            return links[0]
        return Code(" and ".join(f"({link.text})" for link in links), Rank.AND)

    def _compared(self, left: nodes.Expr, operator: str, right: nodes.Expr) -> Code:
        if operator not in ("in", "notin"):
            left = _as_slice(left) if isinstance(right, nodes.Const) else left
        elif not isinstance(right, nodes.List | nodes.Tuple):
            part, whole = self.primary(left), self.subject(right)
            found = f"{whole}.split({part}) | length > 1"
            if not (isinstance(left, nodes.Const) and left.value):
                found = f"{part} == '' or {found}"
            text = f"({found}) if {whole} is string else {part} in {whole}"
            return Code(text, Rank.LOOSE) if operator == "in" else Code(f"not ({text})", Rank.NOT)
        return super().expression(nodes.Compare(left, [nodes.Operand(operator, right)]))

    def _may_be_missing(self, node: nodes.Node) -> bool:
        return bool(_key(node)) or (isinstance(node, nodes.Name) and node.name in self.free)


def _changed(node: _Node, **fields: object) -> _Node:
    changed = copy.copy(node)
    vars(changed).update(fields)
    return changed


def _mapped(name: str) -> str:
    """genai takes a macro for a filter."""
    return f"map('{name}' if attnc_jinja else '{_MAPPED[name]}')"


def _truth(node: nodes.Node, code: Code) -> Code:
    """To the engine an empty object is true."""
    if not _may_be_mapping(node):
        return code
    value = code.text if code.rank >= Rank.FILTER else f"({code.text})"
    return Code(f"{value} and {value} != {{}}", Rank.AND)


def _may_be_mapping(node: nodes.Node) -> bool:
    match node:
        case nodes.Name(name="add_generation_prompt" | "tools" | "messages"):
            return False
        case nodes.Getattr(node=nodes.Name(name="loop"), attr=name):
            return name.endswith("item")
        case nodes.Call(node=nodes.Getattr(attr=name)) | nodes.Filter(name=name):
            return name in ("get", "d", "default", "first", "last")
        case nodes.And() | nodes.Or():
            return _may_be_mapping(node.left) or _may_be_mapping(node.right)
    return isinstance(
        node, nodes.Name | nodes.Getattr | nodes.Getitem | nodes.CondExpr | nodes.Dict
    )


def _key(node: nodes.Node) -> nodes.Const | None:
    """The name of the field that `a.name` or `a['name']` reads."""
    match node:
        case nodes.Getattr(attr=name) | nodes.Getitem(arg=nodes.Const(value=str(name))):
            return nodes.Const(name)
    return None


def _as_slice(node: nodes.Expr) -> nodes.Expr:
    """The engine gives null for a string's `[0]` or `[-1]`, but it can slice one."""
    match node:
        case nodes.Getitem(node=nodes.Call() | nodes.Filter()):
            return node
        case nodes.Getitem(arg=nodes.Const(value=0)):
            part = nodes.Slice(None, nodes.Const(1), None)
        case nodes.Getitem(arg=nodes.Neg(node=nodes.Const(value=1)) as last):
            part = nodes.Slice(last, None, None)
        case _:
            return node
    is_text = nodes.Test(node.node, "string", [], [], None, None)
    return nodes.CondExpr(is_text, _changed(node, arg=part), node)


def _changes_json(option: nodes.Pair | nodes.Keyword) -> bool:
    """Whether a keyword of `tojson` asks for more than the default."""
    is_off = isinstance(option.value, nodes.Const) and not option.value.value
    return not (option.key in ("ensure_ascii", "sort_keys") and is_off)


def _is_boolean(node: nodes.Node) -> bool:
    if isinstance(node, nodes.And | nodes.Or):
        return _is_boolean(node.left) and _is_boolean(node.right)
    return isinstance(node, nodes.Compare | nodes.Test | nodes.Not)


def _conditions(tree: nodes.Template) -> Iterator[nodes.Node]:
    """The expressions of which only the truth matters."""
    pending: list[nodes.Node] = [node.node for node in tree.find_all(nodes.Not)]
    pending += [node.test for node in tree.find_all(nodes.If)]
    pending += [node.test for node in tree.find_all(nodes.CondExpr)]
    pending += [node.test for node in tree.find_all(nodes.For) if node.test]
    while pending:
        yield (node := pending.pop())
        if isinstance(node, nodes.And | nodes.Or):
            pending += [node.left, node.right]
