"""LoRA on a stack of experts, as a pair of factors for each expert and projection."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from numpy.typing import NDArray

from attnc.checkpoints.computed import Computed, like
from attnc.checkpoints.peft import OTHER_BASE, Adapter, Factors
from attnc.checkpoints.shards import Entry
from attnc.checkpoints.stacks import OneEach
from attnc.diagnostics import error
from attnc.ir.experts import Stack


@dataclass(frozen=True)
class _Share(Computed):
    """One expert's A, or the `outputs` of its B: a start, an end and a step.

    PEFT gives each expert a run of A's rows, and every n-th column of B. If they are `turned`,
    its A is over the outputs and its B over the inputs.
    """

    whole_stack: Factors
    experts: int
    expert: int
    turned: bool
    outputs: tuple[int, int, int] | None

    @property
    def sources(self) -> tuple[Entry, ...]:
        return self.whole_stack.a, self.whole_stack.b

    def own_rows(self, first: int, last: int, transposed: bool) -> NDArray[Any]:
        a, b = _read(self.whole_stack)
        a = a.reshape(self.experts, -1, a.shape[1])[self.expert]
        b = b[:, self.expert :: self.experts]
        if self.turned:
            a, b = b.T, a.T
        own = b[slice(*self.outputs)] if self.outputs else a
        return (own.T if transposed else own)[first:last]


def of_experts(
    adapter: Adapter, wrappers: Sequence[str], stacks: Mapping[str, Stack]
) -> Iterator[tuple[str, Factors]]:
    """The factors by the names of the `OneEach` layout.

    `stacks` are one module's adapted parameters, in order. PEFT wraps the module once for each, and
    only the depth of its `wrappers` tells which is which.
    """
    if len(wrappers) != len(stacks):
        message = f"the adapter has {len(wrappers)} changes for {', '.join(stacks)}"
        raise error(message, hint="the config and the tensors come from different saves")
    inner_first = zip(sorted(wrappers, key=len, reverse=True), stacks.items(), strict=True)
    found = [(s, adapter.factors(module, name, s.count)) for module, (name, s) in inner_first]
    for stack, factors in found:
        if sorted(factors.shape) != sorted((stack.outputs, stack.inputs)):
            message = f"the adapter is for experts of {list(factors.shape)}"
            raise error(f"{message}, and `{stack.weight.name}` has others", hint=OTHER_BASE)
    # Square matrices cannot show it.
    shown = (f.shape[0] != s.outputs for s, f in found if s.outputs != s.inputs)
    turned = next(shown, adapter.takes_stacks_as_transposed and not found[0][0].transposed)
    for stack, factors in found:
        yield from _shares(stack, factors, turned)


def _shares(stack: Stack, factors: Factors, turned: bool) -> Iterator[tuple[str, Factors]]:
    count, rank = len(stack.each), factors.a.shape[0] // stack.count
    size = stack.outputs // count
    for index, weight in enumerate(OneEach(stack).weights):
        expert, at = divmod(index, count)
        rows = (at, stack.outputs, 2) if stack.interleaved else (at * size, at * size + size, 1)
        where = factors, stack.count, expert, turned
        a = _Share(*like(factors.a, (rank, stack.inputs)), *where, None)
        b = _Share(*like(factors.b, (size, rank)), *where, rows)
        yield weight.name, replace(factors, a=a, b=b)


@functools.lru_cache(maxsize=1)
def _read(factors: Factors) -> tuple[NDArray[Any], NDArray[Any]]:
    return factors.a.whole(), factors.b.whole()
