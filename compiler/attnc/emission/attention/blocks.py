"""Which block each token of a step is in. A block never spans two steps."""

from __future__ import annotations

from collections.abc import Sequence

from attnc.emission.graph import Element, Value
from attnc.emission.sharing import Shared, once, only_if
from attnc.emission.step import Step
from attnc.ir import masks
from attnc.lowering.attention.schedule import SINGLE


class BlockIds(Shared):
    def __init__(self, step: Step) -> None:
        super().__init__(step.b, "/blocks")
        self._step = step

    def batch(self) -> Value:
        return self._step.batch()

    def at(self, blocks: masks.Blocks, positions: Value) -> Value:
        """The id at each position: above 0 inside a block, and 0 or less anywhere else."""
        b, step = self.b, self._step
        column = b("Sub", positions, b("Sub", step.per_row(step.start), 1))
        clipped = b("Min", b("Max", column, 0), b("Add", step.on_device(step.size), 1))
        return b("GatherElements", self._bordered(blocks), clipped, axis=1)

    def longest(self, kinds: Sequence[masks.Blocks]) -> Value:
        """A bound on the tokens in one block of the step, on the host. It waits for the device."""
        b, step = self.b, self._step
        longest = b.const(
            [max((k.length for k in kinds if isinstance(k, masks.Prefix)), default=0)]
        )
        for runs in (kind for kind in kinds if isinstance(kind, masks.Runs)):
            shape = b("Concat", step.batch(), b("Add", step.size, 2), axis=0)
            ids, inside = b("Max", self._ids(runs), 0), b.cast(step.in_run(runs), "f32")
            zeros = b("Expand", b.const(0.0, "f32"), shape)
            sizes = b("ScatterElements", zeros, ids, inside, axis=1, reduction="add")
            most = b.cast(b("ReduceMax", sizes, keepdims=0), "i64")
            longest = b("Max", longest, b("Shape", b("Range", 0, most, 1)))
        return b("Min", longest, step.size)

    def absent(self, kinds: Sequence[masks.Blocks]) -> Value:
        """Whether the step has no token of those runs, on the host. Several tokens wait to know."""
        b = self.b

        def build() -> dict[str, tuple[Value, Element]]:
            step = self._step.here()
            runs = (step.in_run(kind) for kind in kinds if isinstance(kind, masks.Runs))
            found = b("ReduceMax", b("Max", *runs), keepdims=0)
            # As a shape, the answer leaves the branch without another wait.
            return {"found": (b("Range", 0, found, 1), "i64")}

        several = None if self._step.phase else b("Not", self._step.holds(SINGLE))
        return b("Less", b("Shape", only_if(b, several, build)["found"]), 1)

    def extent(
        self, kinds: Sequence[masks.Blocks], first: Value, stop: Value
    ) -> tuple[Value, Value]:
        """The columns `first` to `stop`, widened to hold every block that they cut, in any row."""
        b, columns = self.b, self._step.columns
        last = b("Sub", stop, 1)
        low, high = first, last
        for blocks in kinds:
            ids = self._ids(blocks)
            before = b("Where", b("Equal", ids, b("Gather", ids, first, axis=1)), columns, low)
            after = b("Where", b("Equal", ids, b("Gather", ids, last, axis=1)), columns, high)
            low = b("Min", low, b("ReduceMin", before, keepdims=0))
            high = b("Max", high, b("ReduceMax", after, keepdims=0))
        return low, b("Add", high, 1)

    @once
    def _ids(self, blocks: masks.Blocks) -> Value:
        """[rows, size]. A token outside every block has a negative id of its own."""
        b, step = self.b, self._step
        alone = b("Sub", -1, step.columns)
        if isinstance(blocks, masks.Prefix):
            early = b("Less", step.positions(), blocks.length)
            return b("Where", b("And", early, step.is_real()), 1, alone)
        inside = step.in_run(blocks)
        # Counting the other tokens gives each run one number.
        numbered = b("Add", b("CumSum", b("Sub", 1, inside), 1), 1)
        return b("Where", b("Less", 0, inside), numbered, alone)

    @once
    def _bordered(self, blocks: masks.Blocks) -> Value:
        """The ids between two columns of zeros, which stand for all that is outside the step."""
        zeros = self.b("Mul", self._step.per_row(self._step.real), 0)
        return self.b("Concat", zeros, self._ids(blocks), zeros, axis=1)
