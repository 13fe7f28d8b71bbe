"""The changes that adapters make to a decoder's program."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

from attnc.ir.experts import Experts, Stack
from attnc.ir.indices import are_tokens
from attnc.ir.program import Elementwise, Linear, Lookup, Op, Program, Tensor, Weight


@dataclass(frozen=True)
class LowRank(Op):
    """`x @ A @ B`, where the caller may give A and B as inputs. Without them it is 0."""

    module: str

    digest_name = "low_rank"
    mixes_rows = False
    states = ()
    weights = ()

    @property
    def factors(self) -> tuple[str, str]:
        """The names of the graph inputs A, which is [in, rank], and B, which is [rank, out]."""
        return f"{self.module}.lora_A", f"{self.module}.lora_B"


def token_tables(program: Program) -> list[Weight]:
    """The tables that have a row for each token id."""
    lookups = (t for t in program.tensors if t.inputs and are_tokens(t.inputs[0]))
    return [t.op.table for t in lookups if isinstance(t.op, Lookup)]


def head_of(program: Program) -> Linear | None:
    """The last linear, if it has an output for each logit."""
    last = next((t for t in reversed(program.tensors) if isinstance(t.op, Linear)), None)
    if last and isinstance(last.op, Linear) and last.width == program.result.width:
        return last.op
    return None


def untied(program: Program, name: str) -> Program:
    """The head gets a weight of its own."""
    head = head_of(program)
    assert head
    own = replace(head, weight=replace(head.weight, name=name))
    return _rewritten(program, lambda t: replace(t, op=own) if t.op is head else t)


def resized(program: Program, weights: Mapping[Weight, Weight]) -> Program:
    """Token tables, the head and its bias are replaced by ones for another vocabulary."""
    vocab, logits = program.result.width, set[Tensor]()

    def rewrite(t: Tensor) -> Tensor:
        if isinstance(t.op, Lookup) and t.op.table in weights:
            return replace(t, op=Lookup(weights[t.op.table]))
        if isinstance(t.op, Linear) and t.op.weight in weights:
            new = weights[t.op.weight]
            op = replace(t.op, weight=new, bias=t.op.bias and weights[t.op.bias])
            logits.add(t := replace(t, op=op, width=new.shape[op.transposed]))
        elif t.width == vocab and (source := next((x for x in t.inputs if x in logits), None)):
            logits.add(t := replace(t, width=source.width))
        return t

    return _rewritten(program, rewrite)


def off_grid(program: Program, stacks: Collection[Stack]) -> Program:
    """Experts whose matrices change no longer hold MXFP4 values."""

    def rewrite(t: Tensor) -> Tensor:
        if isinstance(t.op, Experts) and any(stack in stacks for stack in t.op.stacks):
            return replace(t, op=replace(t.op, mxfp4=False))
        return t

    return _rewritten(program, rewrite)


def with_low_ranks(program: Program, weights: Collection[str], head: str | None) -> Program:
    """Adds a `LowRank` to each linear of these weights. `head` names a tied head's own."""
    tied = head_of(program) if head else None

    def rewrite(t: Tensor) -> Tensor:
        name = head if t.op is tied else t.op.weight.name if isinstance(t.op, Linear) else None
        if name is None or name not in weights:
            return t
        change = replace(t, op=low_rank_of(name))
        return replace(t, op=Elementwise("+"), inputs=(t, change))

    return _rewritten(program, rewrite)


def marker_inputs(adapters: Collection[str]) -> dict[str, str]:
    """For each of several switchable adapters, an input that only its file gives.

    ONNX Runtime would mix the factors of two that are active, so the graph counts these.
    """
    return {name: f"adapter.{name}" for name in adapters if len(adapters) > 1}


def low_rank_of(weight: str) -> LowRank:
    return LowRank(weight.removesuffix(".weight"))


def _rewritten(program: Program, rewrite: Callable[[Tensor], Tensor]) -> Program:
    """`rewrite` gives a tensor's replacement, whose own inputs may be new too."""
    replaced: dict[Tensor, Tensor] = {}
    tensors: dict[Tensor, None] = {}
    for tensor in program.tensors:
        new = rewrite(replace(tensor, inputs=tuple(replaced[x] for x in tensor.inputs)))
        replaced[tensor] = new
        tensors |= dict.fromkeys((*new.inputs, new))
    return Program(tuple(tensors))
