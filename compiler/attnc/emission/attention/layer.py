"""One layer's attention: its write, its keys and its kernel, in each phase that the program has."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from attnc.emission import names
from attnc.emission.attention.caches.buffers import Buffers, Cache
from attnc.emission.attention.caches.int8 import Scaling, rounded
from attnc.emission.attention.caches.writes import Writes
from attnc.emission.attention.heads import Heads, Order, Projections, split_heads
from attnc.emission.attention.kernels.gqa import Gqa
from attnc.emission.attention.kernels.standard import Attended
from attnc.emission.attention.keys import Keys, Tests
from attnc.emission.attention.reading import attend
from attnc.emission.attention.tiles.batch import in_place
from attnc.emission.graph import Value
from attnc.emission.sharing import Case, after, first_case, nothing
from attnc.emission.step import Step
from attnc.ir.attention import Layer
from attnc.lowering.attention.assignment import Parts
from attnc.lowering.attention.schedule import SINGLE, GqaKernel, Kernel, Write


@dataclass(frozen=True)
class _Choice:
    """A kernel with the `tests` of its own If, and all that hold in the steps that `reach` it."""

    kernel: Kernel
    tests: Tests
    reach: Tests


def _choices(parts: Parts, tests: Tests = (), reach: Tests = ()) -> list[_Choice]:
    choices = []
    for kernel in parts.kernels:
        own = ((kernel.when, True),) if kernel.when else ()
        # One query's mask is small, so it is built whatever the phase.
        known = tuple(test for test in reach if not (kernel.single and test[0] == SINGLE))
        choices.append(_Choice(kernel, (*tests, *own), (*known, *own)))
        reach += tuple((when, False) for when, _ in own)
    return choices


class Attention:
    """Emits the layers of one program, in order."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self._written: dict[int, Cache] = {}

    def __call__(self, layer: Layer, given: Projections) -> Value:
        """Cache this step's keys and values, and give [tokens, heads * head_dim]."""
        b, group = self._step.b, layer.group
        buffers = self._step.shared(Buffers, group)
        scaling = Scaling(b, self._step.plan, layer) if buffers.planned.int8 else None
        if layer.lender is None:
            before = Cache(buffers.past(layer.index))
        else:
            before = self._written.get(layer.lender) or Cache(buffers.declared(layer.lender))
        given = scaling.inputs(given) if scaling else given
        result, cache = _Layer(self._step, layer, given, before).emit()
        width = group.heads * group.head_dim
        if layer.lender is None:
            if cache.tables and self._step.phase:
                result = after(b, result, width, cache.buffers)
            buffers.declare(layer.index, cache.buffers)
            self._written[layer.index] = cache
        # As a branch's output, this Reshape would be a copy.
        rows = b("Reshape", result, [-1, width])
        return scaling.result(rows) if scaling else rows


class _Layer:
    def __init__(self, step: Step, layer: Layer, given: Projections, before: Cache) -> None:
        self._b, self._step, self._layer = step.b, step, layer
        self._given, self._before = given, before
        self._keys = step.shared(Keys, layer.group)

    def emit(self) -> tuple[Value, Cache]:
        """The one place where a layer tells the phases apart."""
        step, own = self._step, self._step.plan.phases.layers[self._layer.index]
        if step.phase or own.dispatch == "none":
            parts = own.phases[step.phase or "prefill"]
            return self._compose(parts.write, _choices(parts), single=step.single)
        if own.dispatch == "select":
            return self._select(own.decode, own.prefill)
        several = _choices(own.prefill, reach=((SINGLE, False),))
        if own.dispatch == "kernels":
            one = _choices(own.decode, tests=((SINGLE, True),))
            return self._compose(own.prefill.write, [*one, *several], single=False)
        cases: list[Case] = [
            (
                step.holds(SINGLE),
                "decode",
                partial(self._branch, own.decode.write, _choices(own.decode), single=True),
            ),
            (None, "prefill", partial(self._branch, own.prefill.write, several, single=False)),
        ]
        result, *rest = first_case(self._b, cases)
        count = len(self._before.buffers)
        return result, Cache(tuple(rest[:count]), tuple(rest[count:]))

    def _branch(self, write: Write, choices: Sequence[_Choice], *, single: bool) -> list[Value]:
        """ORT hands a branch the buffers that the If's outputs are bound to: it writes in place."""
        result, cache = self._compose(write, choices, single=single)
        if write == "none":
            return [result]
        layers, element = self._step.plan.phases.layers, self._step.plan.target.cache_dtype
        borrowers = (each for each in layers.values() if each.layer.lender == self._layer.index)
        if write != "ring" or all(each.prefill.kernels[0].single for each in borrowers):
            return [result, *cache.buffers]
        tables = cache.tables or [nothing(self._b, element) for _ in cache.buffers]
        return [result, *cache.buffers, *tables]

    def _compose(
        self, write: Write, choices: Sequence[_Choice], *, single: bool
    ) -> tuple[Value, Cache]:
        heads, cache = self._write(write, [each.kernel for each in choices], single=single)
        if len(choices) > 1:

            def case(choice: _Choice) -> Case:
                read = partial(self._read, write, choice, heads, cache)
                return self._keys.passes(choice.tests), choice.kernel.name, lambda: [read().result]

            return first_case(self._b, [case(choice) for choice in choices])[0], cache
        attended = self._read(write, choices[0], heads, cache)
        if attended.scores:
            shape = ("batch", self._layer.group.heads, None, None)
            self._b.output(attended.scores, names.scores(self._layer.index), "f32", shape)
        return attended.result, Cache(attended.present) if write == "kernel" else cache

    def _select(self, decode: Parts, prefill: Parts) -> tuple[Value, Cache]:
        b, group = self._b, self._layer.group
        (one,), (several,), write = _choices(decode), _choices(prefill), prefill.write
        heads, cache = self._write(write, [several.kernel], single=False, by_token=True)
        with b.scope("prefill"):
            long = self._read(write, several, heads, cache).result
        with b.scope("decode"):
            first = replace(heads[0], value=b("Slice", heads[0].value, [0], [1], [1]), single=True)
            short = self._read(write, one, [first], cache).result
            whole = in_place(several.kernel)
            sizes = [group.heads * group.head_dim] if whole else [group.heads, group.head_dim]
            short = b("Reshape", short, [0, 1, *sizes])
        return b("Where", self._step.is_single_on_device(), short, long), cache

    def _write(
        self, write: Write, kernels: Sequence[Kernel], *, single: bool, by_token: bool = False
    ) -> tuple[list[Heads], Cache]:
        """Q, K and V in the order that their readers want, and the cache after the write."""
        step, group, first = self._step, self._layer.group, kernels[0]
        fused = isinstance(first, GqaKernel)
        of_query: Order = "token" if fused or by_token or first.keys == "tiles" else "head"
        takes_new = fused and (write == "kernel" or first.keys == "sliced")
        of_new: Order = "token" if takes_new or (write == "ring" and not single) else "head"
        inside = isinstance(first, GqaKernel) and first.writes and (first.rotates or not group.rope)
        query, *new = split_heads(
            step, group, self._given, (of_query, of_new), single=single, rotate=not inside
        )
        if self._keys.planned.int8 and write != "kernel":
            dtype = step.plan.target.dtype
            new = [replace(x, value=rounded(self._b, x.value, dtype)) for x in new]
        return [query, *new], step.shared(Writes, group)(write, self._before, new)

    def _read(
        self, write: Write, choice: _Choice, heads: Sequence[Heads], cache: Cache
    ) -> Attended:
        kernel, sinks = choice.kernel, self._given.sinks
        if isinstance(kernel, GqaKernel):
            return self._step.shared(Gqa, self._layer.group)(
                kernel, choice.reach, heads, cache, sinks
            )
        new = heads[1:] if write == "kernel" else ()
        return attend(self._keys, kernel, choice.reach, heads[0], new, cache, sinks)
