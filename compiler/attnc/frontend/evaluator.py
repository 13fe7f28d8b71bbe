"""Evaluates expressions, within limits on work and depth.

An `AttncError` with no diagnostics means that the cause has been reported elsewhere.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from attnc import limits
from attnc.diagnostics import AttncError, Diagnostic, Span, error
from attnc.frontend import operators
from attnc.frontend.blocks import keywords
from attnc.frontend.builtins import formulas
from attnc.frontend.builtins.registry import BUILTINS
from attnc.frontend.calls import Call, Signature
from attnc.frontend.kinds import FLAG, FUNCTION, LIST, Given, kind
from attnc.frontend.modules import File
from attnc.frontend.trace import Trace
from attnc.frontend.values import Builtin, Closure, Context, Function, Mask, Scope, Value, is_whole
from attnc.ir.program import Input, Op, Tensor
from attnc.syntax import tree
from attnc.syntax.mistakes import unused_value

_CONDITION = kind("a mask, or true or false", lambda value: isinstance(value, Mask | bool))
_PREFIX = kind("texts and whole numbers", lambda v: isinstance(v, str) or is_whole(v))


class Evaluator:
    """A subclass says what top-level names mean and what the target supports."""

    def __init__(self, files: Sequence[File], shrink: bool) -> None:
        self.shrink = shrink
        self.context = Context()
        self.trace: Trace | None = None
        self.origin: Span | None = None  # the innermost call in progress in a user's file
        self.lacks: list[str] = []  # capabilities whose absence decided a condition
        self.thorough = False  # look for lacks behind `false and` and `true or` too
        self._stdlib = {id(file.module.source) for file in files if file.in_stdlib}
        self._steps = self._depth = 0
        self._exhausted: Diagnostic | None = None

    def top_level(self, file: File, name: tree.Name) -> Value:
        raise NotImplementedError

    def supports(self, capability: str, span: Span) -> bool:
        raise NotImplementedError

    def spend(self, steps: int, span: Span) -> None:
        self._steps += steps
        if self._steps > limits.STEPS:
            message = f"evaluating this spec takes more than {limits.STEPS:,} steps"
            self._exhausted = self._exhausted or Diagnostic(message, self._place(span))
            raise AttncError(self._exhausted)

    def make_room(self, items: int, span: Span) -> None:
        if items > limits.LIST_ITEMS:
            raise error(f"a list may hold at most {limits.LIST_ITEMS:,} items, not {items:,}", span)
        self.spend(items // 2, span)

    def text(self, text: str, span: Span) -> str:
        """Account for a text that has just been made."""
        if len(text) > limits.TEXT_LENGTH:
            raise error(f"this text is longer than {limits.TEXT_LENGTH:,} characters", span)
        self.spend(len(text) // 32, span)
        return text

    def tensor(self, op: Op, inputs: tuple[Tensor, ...], width: int, span: Span) -> Tensor:
        if not self.trace:
            hint = "pass the weight itself, and do this in a function that the decoder calls"
            raise error("only a decoder or an encoder can compute with a weight", span, hint)
        if len(self.trace.places) >= limits.TENSORS:
            raise error(f"a program may have at most {limits.TENSORS:,} tensors", span)
        exact = self.trace.is_exact(op, inputs)
        in_f32 = exact or (self.context.in_f32 and not isinstance(op, Input))
        made = Tensor(op, inputs, width, self.context.prefix, in_f32)
        self.trace.places[made] = self._place(span)
        if exact:
            self.trace.exact.add(made)
        return made

    def input(self, name: Any, width: int, span: Span) -> Tensor:
        assert self.trace
        if name not in self.trace.inputs:
            self.trace.inputs[name] = self.tensor(Input(name), (), width, span)
        return self.trace.inputs[name]

    @contextmanager
    def tracing(self, trace: Trace) -> Iterator[Trace]:
        outer, self.trace = self.trace, trace
        try:
            yield trace
        finally:
            self.trace = outer

    @contextmanager
    def inside(self, context: Context) -> Iterator[None]:
        outer, self.context = self.context, context
        try:
            yield
        finally:
            self.context = outer

    def given(self, node: tree.Node, scope: Scope) -> Given:
        self.spend(1, node.span)
        if self._depth >= limits.CALL_NESTING:
            message = f"calls and expressions are nested more than {limits.CALL_NESTING} deep"
            raise error(message, node.span, "there is no recursion; use `fold` to repeat a step")
        self._depth += 1
        try:
            return Given(_RULES[type(node)](self, node, scope), node.span)
        finally:
            self._depth -= 1

    def define(self, definition: tree.Definition, scope: Scope) -> Value:
        name, keyword, value = definition.name.text, definition.keyword, definition.value
        if isinstance(value, tree.Function) and keyword != "feature":
            return Closure(name, keyword, value, scope)
        return _promised(keyword, name, self.given(value, scope))

    def apply(self, function: Function, arguments: Sequence[Value], span: Span) -> Value:
        """Call a function from Python, with arguments by position."""
        self.spend(1, span)
        given = [Given(argument, span) for argument in arguments]
        return self._invoke(function, [None] * len(given), given, span)

    def _invoke(
        self,
        function: Function,
        names: Sequence[tree.Name | None],
        arguments: Sequence[Given],
        span: Span,
    ) -> Value:
        node = function if isinstance(function, Builtin) else function.node
        signature = Signature.of(function.name, node)
        self.spend(len(signature.parameters or ()) // 4, span)
        bound = dict(zip(signature.bind(names, span), arguments, strict=True))
        outer, self.origin = self.origin, self._place(span)
        try:
            if isinstance(function, Closure):
                return self._run(function, bound)
            self.spend(_items_read(function, arguments) // 4, span)
            defaults = {name: Given(value, span) for name, value in function.defaults.items()}
            return function.run(Call(defaults | bound, function.name, span, self))
        except AttncError as mistake:
            raise AttncError(*(self._moved(d, span) for d in mistake.diagnostics)) from None
        finally:
            self.origin = outer

    def _run(self, closure: Closure, bound: Mapping[str, Given]) -> Value:
        scope = closure.scope
        for parameter in closure.node.parameters:
            name = parameter.name.text
            if name in bound:
                value = bound[name].value
            else:
                assert parameter.default
                value = self.given(parameter.default, scope).value
            scope = scope.with_name(name, value)
        return _promised(closure.keyword, closure.name, self.given(closure.node.result, scope))

    def _place(self, span: Span) -> Span:
        return self.origin or span if id(span.source) in self._stdlib else span

    def _moved(self, diagnostic: Diagnostic, call: Span) -> Diagnostic:
        """A user cannot mend the stdlib, so a mistake there is shown at the call that led to it."""
        span = diagnostic.span
        if not span or id(span.source) not in self._stdlib or id(call.source) in self._stdlib:
            return diagnostic
        line = span.source.text.split("\n")[span.line - 1].strip()
        note = f"found in {span.source.name}, at `{line}`"
        return replace(diagnostic, span=call, notes=(*diagnostic.notes, note))

    def _name(self, node: tree.Name, scope: Scope) -> Value:
        passed = 0
        while scope.outer and scope.name != node.text:
            scope, passed = scope.outer, passed + 1
        self.spend(passed // 32, node.span)
        if scope.outer:
            return scope.value
        files = scope.file.resolve(node.text)
        if len(files) == 1:
            return self.top_level(files[0], node)
        if not files and isinstance(node, keywords.PerhapsKeyword) and node.keywords.has(node.text):
            return node.text
        if files or node.text not in BUILTINS:
            raise AttncError
        return BUILTINS[node.text]

    def _call(self, node: tree.Call, scope: Scope) -> Value:
        function = FUNCTION.take(self.given(node.function, scope), "what is called")
        values = [argument.value for argument in node.arguments]
        if function is BUILTINS["supports"] and getattr(node.function, "text", "") == "supports":
            values = [keywords.quote(value, keywords.CAPABILITIES) for value in values]
        names = [argument.name for argument in node.arguments]
        return self._invoke(function, names, self._each(values, scope), node.span)

    def _each(self, nodes: Collection[tree.Node], scope: Scope) -> list[Given]:
        return [self.given(node, scope) for node in nodes]

    def _comprehension(self, node: tree.Comprehension, scope: Scope) -> Value:
        items = []
        for item in LIST.take(self.given(node.over, scope), "what follows `in`"):
            inner = scope.with_name(node.name.text, item)
            if self._holds(node.condition, inner):
                items.append(self.given(node.item, inner).value)
        return tuple(items)

    def _holds(self, condition: tree.Node | None, scope: Scope) -> bool:
        return not condition or FLAG.take(self.given(condition, scope), "the condition of `if`")

    def _check(self, node: tree.Check, scope: Scope) -> Value:
        if self._holds(node.condition, scope):
            pending = [self.given(node.action, scope).value]
            while pending:
                if isinstance(value := pending.pop(), tuple):
                    self.spend(len(value), node.span)
                    pending += value
                elif value is not None:
                    raise unused_value(node.action.span)
        return None

    def _unary(self, node: tree.Unary, scope: Scope) -> Value:
        operand = self.given(node.operand, scope)
        if node.operator == "-":
            return operators.negative(self, operand, node.span)
        value = _CONDITION.take(operand, "what follows `not`")
        return formulas.negate(value, node.span) if isinstance(value, Mask) else not value

    def _binary(self, node: tree.Binary, scope: Scope) -> Value:
        if node.operator in ("and", "or"):
            return self._logic(node, scope)
        left, right = self.given(node.left, scope), self.given(node.right, scope)
        return operators.binary(self, node.operator, left, right, node.span)

    def _logic(self, node: tree.Binary, scope: Scope) -> Value:
        """Leaves in `lacks` only what the deciding side, or sides, put there."""
        what, deciding = f"each side of `{node.operator}`", node.operator == "or"
        start = len(self.lacks)
        left = _CONDITION.take(self.given(node.left, scope), what)
        middle = len(self.lacks)
        if left is deciding:
            with suppress(AttncError):
                if self.thorough and self.given(node.right, scope).value is deciding:
                    return left
            del self.lacks[middle:]
            return left
        given = self.given(node.right, scope)
        right = _CONDITION.take(given, what)
        if isinstance(left, Mask):
            return formulas.join(node.operator, left, formulas.as_mask(given, what), node.span)
        if right is deciding:
            del self.lacks[start:middle]
        return right

    def _choice(self, node: tree.Choice, scope: Scope) -> Value:
        taken = self._holds(node.condition, scope)
        return self.given(node.then if taken else node.otherwise, scope).value

    def _body(self, node: tree.Body, scope: Scope) -> Value:
        for line in node.lines:
            if isinstance(line, tree.Check):
                self.given(line, scope)
            else:
                scope = scope.with_name(line.name.text, self.define(line, scope))
                self.spend(1, line.span)
        return self.given(node.result, scope).value

    def _within(self, node: tree.Within, scope: Scope) -> Value:
        given = self.given(node.prefix, scope)
        prefix = self.context.prefix
        for part in given.value if isinstance(given.value, tuple) else (given.value,):
            self.spend(1, given.span)
            text = str(_PREFIX.take(Given(part, given.span), "the parts of a prefix"))
            prefix = self.text(Context(prefix).qualify(text), given.span)
        with self.inside(replace(self.context, prefix=prefix)):
            return self.given(node.body, scope).value

    def _in_f32(self, node: tree.InF32, scope: Scope) -> Value:
        with self.inside(replace(self.context, in_f32=True)):
            return self.given(node.body, scope).value


def _items_read(function: Builtin, arguments: Sequence[Given]) -> int:
    """How many list items a built-in may go through."""
    if function.name in ("len", "require", "record"):
        return 0
    return sum(len(given.value) for given in arguments if isinstance(given.value, tuple))


def _promised(keyword: str, name: str, given: Given) -> Value:
    """The value of a definition, which its keyword may promise to be of some kind."""
    if keyword == "mask":
        return formulas.as_mask(given, f"`{name}`")
    if keyword == "bias":
        return formulas.as_term(given, f"`{name}`")
    if keyword == "feature":
        return FLAG.take(given, f"feature `{name}`")
    return given.value


_RULES: Mapping[type, Callable[[Evaluator, Any, Scope], Value]] = {
    tree.Literal: lambda e, node, scope: node.value,
    tree.Name: Evaluator._name,
    keywords.PerhapsKeyword: Evaluator._name,
    tree.Parenthesised: lambda e, node, scope: e.given(node.inner, scope).value,
    tree.List: lambda e, node, scope: tuple(item.value for item in e._each(node.items, scope)),
    tree.Comprehension: Evaluator._comprehension,
    tree.Unary: Evaluator._unary,
    tree.Binary: Evaluator._binary,
    tree.Choice: Evaluator._choice,
    tree.Call: Evaluator._call,
    tree.Index: lambda e, node, scope: operators.index(
        e, e.given(node.owner, scope), e.given(node.index, scope), node.span
    ),
    tree.Member: lambda e, node, scope: operators.member(
        e.given(node.owner, scope).value, node.name
    ),
    tree.Function: lambda e, node, scope: Closure("fn", "fn", node, scope),
    tree.Check: Evaluator._check,
    tree.Body: Evaluator._body,
    tree.Within: Evaluator._within,
    tree.InF32: Evaluator._in_f32,
}
