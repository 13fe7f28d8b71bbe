"""A group's caches as the graph's inputs and outputs."""

from __future__ import annotations

from dataclasses import dataclass

from attnc.emission import names
from attnc.emission.graph import Shape, Value
from attnc.emission.sharing import Shared, once
from attnc.emission.step import Step
from attnc.ir.attention import Group

Pair = tuple[Value, ...]  # keys and values, a latent that is both, or nothing

# The names of the axis of slots, in an input and in an output.
_AXES = {"append": ("past", "total"), "scatter": ("capacity",) * 2, "ring": ("ring",) * 2}


@dataclass(frozen=True)
class Cache:
    """One layer's buffers. A step of several tokens reads a ring's `tables` in their place."""

    buffers: Pair
    tables: Pair = ()


class GroupPart(Shared):
    """Nodes that the layers of one group share in one step. `step.shared` gives the only one."""

    def __init__(self, step: Step, group: Group) -> None:
        super().__init__(step.b, f"/attention.{group.name}")
        self.step, self.group = step, group
        self.planned = next(each for each in step.plan.groups if each.group is group)
        layers = (step.plan.phases.layers[layer.index] for layer in self.planned.layers)
        # Whether the nodes for several tokens also run in a step of one, and must then do little.
        self.selects = any(each.dispatch == "select" for each in layers)


class Buffers(GroupPart):
    def past(self, layer: int) -> Pair:
        shape, element = self._shape(0), self.step.plan.target.cache_dtype
        buffers = self.planned.buffers_of(layer)
        return tuple(self.b.input(names.past(*buffer), element, shape) for buffer in buffers)

    def declare(self, layer: int, present: Pair) -> None:
        shape, element = self._shape(1), self.step.plan.target.cache_dtype
        for buffer, value in zip(self.planned.buffers_of(layer), present, strict=True):
            self.b.output(value, names.present(*buffer), element, shape)

    def declared(self, layer: int) -> Pair:
        """What the program that has run left in a layer's buffers."""
        outputs = {value.name: value for value in self.b.graph.outputs}
        return tuple(outputs[names.present(*buffer)] for buffer in self.planned.buffers_of(layer))

    @once
    def slots(self) -> Value:
        """On the host. Read from a buffer, because genai allocates fewer for a short max_length."""
        return self.b("Shape", self.past(self.planned.owners[0].index)[0], start=2, end=3)

    def _shape(self, side: int) -> Shape:
        axis = _AXES[self.planned.update][side]
        return "batch", self.group.kv_heads, axis, self.group.head_dim
