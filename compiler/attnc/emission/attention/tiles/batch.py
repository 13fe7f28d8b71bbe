"""A windowed step as tiles of queries on the batch axis, each with only the keys that it can see.

One Attention node then does work in proportion to the window, and needs no loop.
"""

from __future__ import annotations

from attnc.emission.attention.blocks import BlockIds
from attnc.emission.attention.caches.table import Table
from attnc.emission.attention.masks import Grid
from attnc.emission.graph import Value
from attnc.emission.sharing import counting
from attnc.emission.step import Step
from attnc.ir import masks
from attnc.lowering.attention.schedule import Kernel


def in_place(kernel: Kernel) -> bool:
    """Whether the queries are one tile as they stand, and so are the results."""
    return kernel.by_token and not (kernel.tile or kernel.folded)


class BatchTiles:
    """There are `count` tiles of `size` queries for each row. The last may run past the step."""

    def __init__(self, table: Table, kernel: Kernel) -> None:
        step, facts, group = table.step, table.planned.facts, table.group
        b, self._table, self._kernel = step.b, table, kernel
        self._step, self._kept, self._heads = step, facts.kept, group.heads
        self._kernel_heads = group.kv_heads if kernel.folded and kernel.by_token else group.heads
        most, back = step.size, b.const([facts.window - 1])
        ahead: Value | None = None
        if kernel.tile:
            most = b.const([kernel.tile])
            if kinds := masks.blocks_of(group.mask):
                # Two tokens of one block can see each other however far apart they are.
                longest = step.shared(BlockIds).longest(kinds)
                most, back = b("Max", most, longest), b("Max", back, longest)
                ahead = longest if facts.looks_ahead else None
        self._count = _ceiling(step, step.size, most)
        self._size = self._stop = _ceiling(step, step.size, self._count)
        if ahead:
            self._stop = b("Min", b("Add", self._size, ahead), step.size)
        if total := step.most_keys():
            back = b("Min", back, total)
        if table.selects:
            back = b("Mul", back, step.several())
        self.keys = step.aligned(b("Add", b("Add", back, self._stop), self._kept))
        self._first = b("Mul", counting(b, 0, self._count), step.on_device(self._size))
        self._queries = self._columns(b.const([0]), self._size)

    def pairs(self) -> Value:
        """How many pairs of a query and a key there are, on the host."""
        b = self._step.b
        return b("Mul", b("Mul", self._step.batch(), self._count), b("Mul", self._size, self.keys))

    def grid(self, check: Value) -> tuple[Grid, dict[str, Value]]:
        """Each tile's positions, and the indices of its `rows`, `queries` and `results`.

        They wait for the `check`, a zero on the host.
        """
        b, step = self._step.b, self._step
        low = b("Sub", b("Add", self._stop, self._kept), self.keys)
        keys, valid = self._table.window(self._columns(b("Add", low, check), self._stop))
        queries = b("Add", b("Unsqueeze", step.start, [1, 2]), self._queries)
        flat = [b("Flatten", each, axis=2) for each in (queries, keys, valid)]
        indices = {"rows": self._arranged(self._table.rows(keys, expanded=self._kernel.expanded))}
        if not in_place(self._kernel):
            indices |= {
                "queries": self._arranged(self._query_rows()),
                "results": self._result_rows(),
            }
        return Grid(flat[0], flat[1], flat[2], tiled=True), indices

    def _arranged(self, rows: Value) -> Value:
        """[tiles, heads, length] in the kernel's order."""
        return self._step.b("Transpose", rows, perm=[0, 2, 1]) if self._kernel.by_token else rows

    def _query_rows(self) -> Value:
        """Where each query that the kernel takes is among [batch, step, heads]."""
        b, step = self._step.b, self._step
        length = step.on_device(step.size)
        column = b("Unsqueeze", b("Min", self._queries, b("Sub", length, 1)), [1])
        token = b("Add", b("Mul", self._rows(3), length), column)
        rows = b("Add", b("Mul", token, self._heads), b.const([[h] for h in range(self._heads)]))
        length = b("Mul", self._size, self._heads // self._kernel_heads)
        return b("Reshape", rows, b("Concat", [-1, self._kernel_heads], length, axis=0))

    def _result_rows(self) -> Value:
        """[batch, step, heads]: where each result is among the kernel's."""
        b, step = self._step.b, self._step
        size, column = step.on_device(self._size), b("Unsqueeze", step.columns, [1])
        tile = b("Div", column, size)
        within = b("Sub", column, b("Mul", tile, size))
        tile = b("Add", b("Mul", self._rows(2), step.on_device(self._count)), tile)
        # The kernel gives [tiles, heads, folds, size], or by token [tiles, folds, size, heads].
        last = self._kernel_heads if self._kernel.by_token else 1
        folds = self._heads // last
        heads, fold = zip(*(divmod(head, folds) for head in range(self._heads)), strict=True)
        row = b("Add", b("Mul", b("Add", b("Mul", tile, folds), list(fold)), size), within)
        return b("Add", b("Mul", row, last), list(heads)) if last > 1 else row

    def _rows(self, axes: int) -> Value:
        b = self._step.b
        return b("Unsqueeze", counting(b, 0, self._step.batch()), list(range(1, axes + 1)))

    def _columns(self, low: Value, high: Value) -> Value:
        """[count, high - low]: step columns, counted from each tile's first."""
        b = self._step.b
        return b("Add", b("Unsqueeze", self._first, [1]), counting(b, low, high))


def _ceiling(step: Step, x: Value, divisor: Value) -> Value:
    b = step.b
    return b("Div", b("Add", x, b("Sub", divisor, 1)), divisor)
