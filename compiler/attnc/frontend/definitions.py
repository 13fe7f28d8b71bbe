"""Top-level names, each evaluated once and only when it is needed, and features."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from functools import cached_property

from attnc.diagnostics import AttncError, Span, error
from attnc.frontend.blocks.fields import Fields
from attnc.frontend.blocks.groups import HEAD_DIM, read_group
from attnc.frontend.evaluator import Evaluator
from attnc.frontend.modules import Definition, File
from attnc.frontend.values import Context, Scope, Value
from attnc.syntax import tree
from attnc.targets.target import Target

_SHRUNK_WIDEST_HEAD, _SHRUNK_HEAD = 32, 16


class Definitions(Evaluator):
    """Targets are read first. Until `aim` is called, whatever depends on the target is an error."""

    def __init__(
        self,
        files: Sequence[File],
        circular: Set[Definition],
        forced: Mapping[str, bool],
        shrink: bool,
    ) -> None:
        super().__init__(files, shrink)
        self.thorough = any(forced.values())
        self._files, self._circular, self._forced = files, circular, forced
        self._values: dict[Definition, tuple[Value, Sequence[str]]] = {}
        self._failures: dict[Definition, AttncError] = {}
        self._aimed = False
        self._target: Target | None = None

    def aim(self, target: Target | None) -> None:
        """None means that the target has a mistake, which has been reported."""
        self._aimed, self._target = True, target
        self._failures.clear()

    def supports(self, capability: str, span: Span) -> bool:
        if self._known_target("`supports`", span).supports(capability):
            return True
        self.lacks.append(capability)
        return False

    def top_level(self, file: File, name: tree.Name) -> Value:
        definition = file.definitions[name.text]
        if definition.keyword == "feature" and not self._aimed:
            self._known_target(f"feature `{name.text}`", name.span)
        if definition in self._circular:
            raise AttncError
        if definition in self._failures:
            raise AttncError(*self._failures[definition].diagnostics)
        if definition not in self._values:
            outer, self.lacks = self.lacks, []
            try:
                with self.inside(Context()):
                    value = self._evaluate(file, definition)
                self._values[definition] = value, tuple(dict.fromkeys(self.lacks))
            except AttncError as mistake:
                self._failures[definition] = mistake
                raise
            finally:
                self.lacks = outer
        value, lacks = self._values[definition]
        self.lacks += lacks
        return value

    def _evaluate(self, file: File, definition: Definition) -> Value:
        if isinstance(definition, tree.Block):
            return read_group(self, file, definition, self._head_size)
        value, name = self.define(definition, Scope(file)), definition.name
        if definition.keyword != "feature":
            return value
        forced = self._forced.get(name.text, value)
        if forced and not value and self.lacks and self._target:
            raise error(
                f"feature `{name.text}` cannot be forced on: {self._target.lack(self.lacks[0])}",
                name.span,
                f"choose a target that has it, or drop `--feature {name.text}=on`",
            )
        if forced and not value:
            self.lacks.clear()
        return forced

    def _known_target(self, what: str, span: Span) -> Target:
        if not self._aimed:
            hint = "the target decides what is supported, so it is read first"
            raise error(f"a target cannot depend on {what}", span, hint)
        if self._target is None:
            raise AttncError
        return self._target

    def _head_size(self, written: int) -> int:
        """Shrinking keeps the widest heads wider, since their difference shapes the plan."""
        if not self.shrink:
            return written
        return min(written, _SHRUNK_WIDEST_HEAD if written >= self._widest_head else _SHRUNK_HEAD)

    @cached_property
    def _widest_head(self) -> int:
        self._widest_head = 0  # in case a head's size mentions another group
        blocks = ((f, block) for f in self._files for block in f.module.blocks("attention"))
        return max(Fields(self, f, block).get("head_dim", HEAD_DIM) or 0 for f, block in blocks)
