"""A standard kernel over a cache: all at once, in a batch of tiles, or in a Loop over them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from attnc.emission.attention.caches.buffers import Buffers, Cache
from attnc.emission.attention.heads import Heads
from attnc.emission.attention.kernels.key_tiles import KeyTiles
from attnc.emission.attention.kernels.standard import Attended, KernelEmitter
from attnc.emission.attention.keys import Keys, Read, Tests
from attnc.emission.attention.sinks import Sinks
from attnc.emission.attention.tiles.batch import in_place
from attnc.emission.attention.tiles.loop import LoopTiles
from attnc.emission.graph import Value
from attnc.lowering.attention.schedule import Kernel


def attend(
    keys: Keys,
    kernel: Kernel,
    tests: Tests,
    query: Heads,
    new: Sequence[Heads],
    cache: Cache,
    sinks: Value | None,
) -> Attended:
    """The kernel appends any `new` keys and values to the cache itself."""
    b, step, group = keys.b, keys.step, keys.group
    dtype = step.plan.target.dtype
    emitter = KernelEmitter(
        b,
        group,
        dtype,
        kernel,
        sinks=Sinks(b, group, sinks) if sinks else None,
        transposes=not (query.single or kernel.single or kernel.keys == "tiles"),
    )
    if kernel.key_tile:
        slots = step.shared(Buffers, group).slots()
        tiles = step.shared(KeyTiles.of, slots, kernel.key_tile, group.head_dim)
        emitter = replace(emitter, key_tiles=tiles)

    def run(queries: Value, read: Read) -> Attended:
        given = [x.by_head() for x in new] or read.keys
        if keys.planned.int8:
            given = [b.cast(x, dtype) for x in given]
        return emitter(
            queries,
            given[0],
            given[-1],  # a latent is both
            read.mask,
            nonpad=read.nonpad,
            past=read.keys if new else (),
            causal=not (read.mask or kernel.single),
        )

    if in_place(kernel):
        return run(query.by_token(), keys.read(kernel, tests, cache))
    if kernel.keys == "tiles":
        shared, rows = keys.shared(kernel, tests), [-1, group.head_dim]
        queries = b("Gather", b("Reshape", query.by_token(), rows), shared["queries"])
        result = run(queries, keys.read(kernel, tests, cache)).result
        return Attended(b("Gather", b("Reshape", result, rows), shared["results"]))
    queries = query.by_head()
    if kernel.operator == "MatMul" and (zero := step.here().shared(Keys, group).excess(kernel)):
        # The scores do not wait for the mask, so they must wait for its check.
        queries = b("Reshape", queries, b("Add", [0] * 4, zero))
    if not kernel.tile:
        return run(queries, keys.read(kernel, tests, cache))

    def tile(first: Value, stop: Value) -> Value:
        part = b("Slice", queries, first, stop, [2])
        return run(part, keys.read_tile(kernel, tests, first, stop, cache)).result

    return Attended(step.shared(LoopTiles, kernel.tile).run(tile, group.heads * group.head_dim))
