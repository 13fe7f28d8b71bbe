"""A chat template that gives transformers' text in genai's template engine too."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

from jinja2 import TemplateSyntaxError, nodes

from attnc.prompts.expressions import Expressions
from attnc.prompts.helpers import helpers_of
from attnc.prompts.printer import Code, UnprintableError, block, quoted, tag
from attnc.prompts.templates import environment

_HEADING = "{#- Rewritten by attnc, to give transformers' text in onnxruntime-genai too. #}"
_WHOLE_TOOLS = "{#- genai flattens each tool, unless the template has the words tool.function. #}"
_OPTIONAL = ("tools", "documents")
_GIVEN = ("messages", "add_generation_prompt", *_OPTIONAL)
_TOKENS_IT_KNOWS = ("bos_token", "eos_token")


@dataclass(frozen=True)
class Portable:
    """`lacking` names what the template uses and genai's engine does not have."""

    text: str
    lacking: tuple[str, ...] = ()


def portable(
    template: str,
    special_tokens: Mapping[str, str],
    unspaced: Sequence[str] = (),
    composes: bool = False,
) -> Portable:
    """The template itself if it cannot be rewritten.

    If `unspaced` is given, a space goes before a text that begins with none of those. If it
    `composes`, genai gets the text in Unicode's form C.
    """
    if template.startswith(_HEADING):
        return Portable(template)
    try:
        tree = environment().parse(template)
        rewriter = _Scopes(tree, (*_GIVEN, *special_tokens))
        lines = [*_spaced(rewriter.lines(tree.body), unspaced)]
        if composes:
            lines = _composed(lines, has_spans=tree.find(nodes.Scope) is not None)
        body = "\n".join([*_opening_lines(tree, special_tokens), *lines])
        notes = [_WHOLE_TOOLS] if "tools" in _names(tree, "load") else []
        text = "\n".join([_HEADING, *notes, *helpers_of(body), body])
    except TemplateSyntaxError as problem:
        return Portable(template, (f"the syntax on line {problem.lineno} ({problem.message})",))
    except UnprintableError as problem:
        return Portable(template, (str(problem),))
    except RecursionError:
        return Portable(template, ("such deep nesting",))
    return Portable(text, tuple(f"{what} (line {n})" for what, n in rewriter.lacking.items()))


class _Scopes(Expressions):
    """In genai a macro's variables are global, a loop's target outlives the loop, and what one
    pass of a loop sets is there for the next. Only a loop's body has a scope of its own."""

    def __init__(self, tree: nodes.Template, given: Sequence[str]) -> None:
        super().__init__(tree, given)
        self._globals = {*given, *_assigned(tree.body)}
        self._visible = [self._globals]

    def statement(self, node: nodes.Node) -> Iterator[str]:
        if isinstance(node, nodes.For) and not node.recursive:
            yield from self._loop(node)
        elif isinstance(node, nodes.Macro):
            names = [self._parameter(argument.name) for argument in node.args]
            copies = [tag(f"set {a.name} = {n}") for a, n in zip(node.args, names, strict=True)]
            body = self._within({argument.name for argument in node.args}, node.body)
            yield from self.macro(node, names, _scope(chain(copies, body)))
        else:
            yield from super().statement(node)

    def expression(self, node: nodes.Node) -> Code:
        match node:
            case nodes.Call(node=nodes.Name(name=name)) if name in self.macros:
                named = [nodes.Keyword(self._parameter(str(k.key)), k.value) for k in node.kwargs]
                node = nodes.Call(node.node, node.args, named, node.dyn_args, node.dyn_kwargs)
        return super().expression(node)

    def _parameter(self, name: str) -> str:
        return f"attnc_given_{name}" if name in self._globals else name

    def _within(self, names: set[str], body: Sequence[nodes.Node]) -> list[str]:
        self._visible.append(names | _assigned(body))
        lines = [*self.lines(body)]
        self._visible.pop()
        return lines

    def _loop(self, node: nodes.For) -> Iterator[str]:
        targets = _names(node.target, "store")
        carried = sorted(_assigned(node.body) & _read_unset(node.body, set(targets)))
        kept = {name: f"attnc_{len(self._visible)}_{name}" for name in carried}
        resets = [tag(f"set {name} = {outer}") for name, outer in kept.items()]
        loop = self.loop(node, resets + self._within(targets, node.body))
        yield from (tag(f"set {outer} = {name}") for name, outer in kept.items())
        hides = any(targets & names for names in self._visible)
        yield from _scope(loop) if hides and "loop" not in _names(node.iter, "load") else loop


def _scope(lines: Iterable[str]) -> Iterator[str]:
    return block("for attnc_scope in [0]", lines, "endfor")


def _names(node: nodes.Node, context: str) -> set[str]:
    every = [node, *node.find_all(nodes.Name)]
    return {name.name for name in every if isinstance(name, nodes.Name) and name.ctx == context}


def _arms(node: nodes.If) -> list[list[nodes.Node]]:
    return [node.body, *(arm.body for arm in node.elif_), node.else_]


def _assigned(body: Iterable[nodes.Node]) -> set[str]:
    """The variables that these statements may set in their own scope."""
    found: set[str] = set()
    for node in body:
        if isinstance(node, nodes.Assign | nodes.AssignBlock):
            found |= _names(node.target, "store")
        elif isinstance(node, nodes.If):
            found |= _assigned(chain(*_arms(node)))
    return found


def _read_unset(body: Iterable[nodes.Node], known: set[str]) -> set[str]:
    """The variables that may be read before they are set. `known` gains those set on every path."""
    found: set[str] = set()
    for node in body:
        if isinstance(node, nodes.If):
            found |= {n for arm in (node, *node.elif_) for n in _names(arm.test, "load")} - known
            paths = [(arm, set(known)) for arm in _arms(node)]
            found.update(*(_read_unset(arm, after) for arm, after in paths))
            known |= set.intersection(*(after for _, after in paths))
        else:
            found |= _names(node, "load") - known
            known |= _assigned([node])
    return found


def _opening_lines(tree: nodes.Template, special_tokens: Mapping[str, str]) -> Iterator[str]:
    """Sets what transformers passes to a template, and genai does not."""
    yield f"{{{{- attnc_prepare({'tools' * ('tools' in _names(tree, 'load'))}) }}}}"
    for name in sorted(_names(tree, "load") & {*_OPTIONAL}):
        yield tag(f"set {name} = {name} | default(None)")
    for name in sorted(_names(tree, "load") & special_tokens.keys() - {*_TOKENS_IT_KNOWS}):
        yield tag(f"set {name} = {quoted(special_tokens[name])}")


def _spaced(lines: Iterable[str], unspaced: Sequence[str]) -> Iterable[str]:
    if not unspaced:
        return lines
    begins = " or ".join(f"attnc_prompt.startswith({quoted(start)})" for start in unspaced)
    printed = f"{{{{- attnc_prompt if {begins} else ' ' + attnc_prompt }}}}"
    return [*block("set attnc_prompt", lines, "endset"), printed]


def _composed(lines: list[str], has_spans: bool) -> list[str]:
    """transformers finds the assistant's spans only in text that is printed at once."""
    whole = [*block("set attnc_whole_text", lines, "endset")]
    whole.append("{{- attnc_compose(attnc_whole_text) }}")
    return [*block("if attnc_jinja", lines), *block("else", whole, "endif")] if has_spans else whole
