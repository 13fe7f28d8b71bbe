"""What is asked for, with defaults filled in: the input to every planning step."""

from __future__ import annotations

from dataclasses import dataclass, field

from attnc.backends.backend import Backend
from attnc.backends.registry import BACKENDS
from attnc.diagnostics import Diagnostic, error, warning
from attnc.ir import masks
from attnc.ir.attention import Group
from attnc.ir.experts import Experts
from attnc.ir.index_ranges import computed_lookups
from attnc.ir.model import Spec
from attnc.ir.program import Attend, Input, Lookup
from attnc.ir.proofs import Budget, MaskFacts, analyse, check_range
from attnc.ir.recurrent import Recur
from attnc.ir.runs import Rotate
from attnc.options import Io, Need
from attnc.targets.target import Target

DEFAULT_CAPACITY = 8192
LARGEST_CAPACITY = 1 << 24  # positions are exact in f32 up to here


@dataclass(frozen=True)
class Request:
    spec: Spec
    target: Target
    capacity: int
    io: Io
    without: frozenset[str]
    budget: Budget = field(default_factory=Budget, repr=False, compare=False)

    @property
    def backend(self) -> Backend:
        return BACKENDS[self.target.provider]

    @property
    def may_branch(self) -> bool:
        """Whether the graph may hold If and Loop."""
        return self.backend.control_flow and not self.needs("graph_capture")

    @property
    def no_branches(self) -> tuple[bool, str]:
        """The obstacle to a rule that needs If or Loop."""
        if self.needs("graph_capture"):
            return True, "the spec needs `graph_capture`"
        return not self.may_branch, f"{self.backend.label} graphs have no control flow"

    @property
    def contrib(self) -> bool:
        """Whether contrib operators may replace standard ones. By default, if the graph is
        ORT's own anyway, unless a standard form is named."""
        target = self.target
        if target.contrib is not None:
            return target.contrib
        fused = (Recur, Experts) if self.backend.readback_waits else Recur
        own = any(isinstance(tensor.op, fused) for tensor in self.spec.model.decoder.tensors)
        own |= target.quant != "none" or target.int8_cache
        return own and self.spec.cache.form in ("auto", "gqa")

    def needs(self, need: Need) -> bool:
        return need in self.spec.cache.needs

    def borrows(self, group: Group) -> bool:
        layers = self.spec.model.attending
        return any(layer.group is group and layer.lender is not None for layer in layers)

    def has_sinks(self, group: Group) -> bool:
        ops = (tensor.op for tensor in self.spec.model.decoder.tensors)
        return any(isinstance(op, Attend) and op.layer.group is group and op.sinks for op in ops)

    @property
    def against_growing_rewind(self) -> str | None:
        """Why genai cannot rewind a growing cache, if it cannot. attnc's driver rewinds any."""
        model = self.spec.model
        if len({(group.kv_heads, group.head_dim) for group in model.groups}) > 1:
            return "genai cannot rewind a growing cache whose layers differ in shape"
        return "genai cannot rewind a growing cache in a model with media" if model.media else None

    def prove(self, group: Group) -> MaskFacts:
        if group.bias:
            check_range(group.bias, self.capacity, group.at("bias"))
        return analyse(group.mask, group.heads, self.capacity, group.at("mask"), self.budget)


def settle_capacity(spec: Spec) -> tuple[int, list[Diagnostic]]:
    limit, why = min(_limits(spec), key=lambda found: found[0])
    asked, span = spec.cache.capacity, spec.spans.get("capacity")
    if asked is not None and asked > limit:
        raise error(
            f"a capacity of {asked} is beyond {why}", span, f"use a capacity of at most {limit}"
        )
    capacity = asked or min(DEFAULT_CAPACITY, limit)
    for group in spec.model.groups:
        for blocks in masks.blocks_of(group.mask, group.bias):
            if isinstance(blocks, masks.Prefix) and blocks.length > capacity:
                raise error(
                    f"a prefix of {blocks.length} tokens does not fit a capacity of {capacity}",
                    group.at("mask"),
                    "shorten the prefix or raise the capacity",
                )
    backend = BACKENDS[spec.target.provider]
    if (above := backend.aligned(capacity)) == capacity:
        return capacity, []
    rounded = above - (backend.key_alignment if above > limit else 0) or capacity
    message = (
        f"the capacity is {rounded}, not {capacity}: {backend.label}'s fused kernels need a "
        f"multiple of {backend.key_alignment}"
    )
    return rounded, [warning(message, span)]


def _limits(spec: Spec) -> list[tuple[int, str]]:
    limits = [(LARGEST_CAPACITY, f"attnc's limit of {LARGEST_CAPACITY}")]
    if positions := spec.model.positions:
        limits.append((positions, f"the model's {positions} positions"))
    for tensor in spec.model.decoder.tensors:
        if isinstance(tensor.op, Lookup) and tensor.inputs[0].op == Input("positions"):
            table = tensor.op.table
            limits.append((table.shape[0], f"the {table.shape[0]} rows of `{table.name}`"))
        if isinstance(tensor.op, Rotate) and (limit := tensor.op.rotation.limit):
            limits.append((limit, f"the {limit} positions that the rotation of `rotate` suits"))
    aligned = BACKENDS[spec.target.provider].aligned
    tried = min(spec.cache.capacity or DEFAULT_CAPACITY, *(limit for limit, _ in limits))
    for lookup in computed_lookups(spec.model.decoder):
        if lookup.source == "positions" and (fault := lookup.first_fault(aligned(tried))):
            limits.append((fault[0], f"the {fault[0]} positions before {fault[1]}"))
    for group in spec.model.groups:
        if group.rope and (limit := group.rope.limit):
            why = (
                f"the {limit} positions that the RoPE of `{group.name}` suits; past them its "
                "frequencies change, and cached keys would go stale"
            )
            limits.append((limit, why))
    return limits
