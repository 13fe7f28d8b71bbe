"""The decoder graph: one program for each kind of step that the plan tells apart."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from attnc.emission.attention.heads import Projections
from attnc.emission.attention.layer import Attention
from attnc.emission.graph import Builder, Graph, Value
from attnc.emission.length import keep_length
from attnc.emission.ops.recurrent import Recurrent
from attnc.emission.ops.tensors import TensorEmitter, scope_of
from attnc.emission.ops.weights import Weights
from attnc.emission.step import Step
from attnc.ir import program as p
from attnc.ir.recurrent import Convolve, Recur
from attnc.lowering.attention.schedule import SINGLE
from attnc.lowering.phases import Program
from attnc.lowering.plan import Plan
from attnc.lowering.program import Instruction, PackedAttend


def decoder_graph(plan: Plan) -> Graph:
    b = Builder("decoder")
    step, tail = Step(b, plan), plan.phases.tail
    tensors = [t for t in plan.model.decoder.tensors if not isinstance(t.op, p.Constant)]
    last = _ProgramEmitter(step, TensorEmitter(b, plan))
    if len(plan.phases.programs) > 1:
        body = [tensor for tensor in tensors if tensor not in tail]
        read = {x for tensor in tail for x in plan.instructions[tensor].inputs}
        handed = [tensor for tensor in body if tensor in read]
        last.values |= _branch(step, last.emitter, plan.phases.programs, body, handed)
        tensors = [tensor for tensor in tensors if tensor in tail]
    else:
        keep_length(step)
    last.run(tensors)
    last.recurrent.pass_on_unread()
    last_names = {name for state in plan.length.states for name in (state.name, state.output)}
    for values in (b.graph.inputs, b.graph.outputs):
        values.sort(key=lambda value: (value.name != "logits", value.name in last_names))
    return b.finish()


def _branch(
    step: Step,
    emitter: TensorEmitter,
    programs: Sequence[Program],
    tensors: Sequence[p.Tensor],
    handed: Sequence[p.Tensor],
) -> dict[p.Tensor, Value]:
    """One If between two programs. It gives the `handed` tensors and the model's outputs."""
    b = step.b

    def run(program: Program) -> list[Value]:
        # A program of one phase finds its own place, so that its counts stay on the host.
        placed = Step(b, step.plan, program.phase) if program.phase else step.here()
        keep_length(placed)
        ops = copy.copy(emitter)
        if program.integer:
            ops.weights = Weights(b, step.plan.storage, integer=True)
        own = _ProgramEmitter(placed, ops)
        own.run(tensors)
        b.current.declared.sort(key=lambda pair: order.setdefault(pair[1].name, len(order)))
        return [*(own.values[x] for x in handed), *(value for value, _ in b.current.declared)]

    order: dict[str, int] = {}
    then, otherwise = (b.body(each.name, partial(run, each), program=True) for each in programs)
    assert programs[0].when
    fits = step.holds(programs[0].when)
    if programs[0].phase == "prefill":  # a large batch has many tokens even as it decodes
        fits = b("And", fits, b("Not", step.holds(SINGLE)))
    results = b.several("If", len(then.outputs), fits, then_branch=then, else_branch=otherwise)
    for value, (_, output) in zip(results[len(handed) :], then.declared, strict=True):
        assert output.element and output.shape
        b.output(value, output.name, output.element, output.shape)
    return dict(zip(handed, results, strict=False))


class _ProgramEmitter:
    def __init__(self, step: Step, emitter: TensorEmitter) -> None:
        self._b, self._plan, self._step = step.b, step.plan, step
        self.emitter = emitter
        self.recurrent = Recurrent(step, emitter.weights)
        self.values: dict[p.Tensor, Value] = {}
        self._attention = Attention(step)
        self._last_rows: dict[p.Tensor, Value] = {}

    def run(self, tensors: Sequence[p.Tensor]) -> None:
        for tensor in tensors:
            with self._b.scope(scope_of(tensor)):
                instruction = self._plan.instructions[tensor]
                value = self.values[tensor] = self._emit(instruction)
            if self._step.single and tensor.has_rows and tensor.width:
                # ORT reuses a buffer, with no allocation, for a later value of the same stated
                # shape. A prompt's are left unstated, as it would then hold them all at once.
                value.element, value.shape = instruction.element, ("batch", tensor.width)
        if self._plan.model.decoder.result in tensors:
            self._logits()

    def _logits(self) -> None:
        b, plan, result = self._b, self._plan, self._plan.model.decoder.result
        every, vocab = plan.logits == "all", plan.model.vocab
        with b.scope("/logits"):
            rows = self._rows(result, not every)
            # The Cast comes last, since a Reshape into an output is a copy.
            rows = b("Reshape", rows, self._step.row_shape(vocab) if every else [-1, 1, vocab])
            logits = self.emitter.convert(rows, result, "f32")
        b.output(logits, "logits", "f32", ("batch", "sequence" if every else 1, vocab))

    def _emit(self, instruction: Instruction) -> Value:
        b, tensor = self._b, instruction.tensor
        match instruction.op:
            case p.Input("tokens"):
                return b("Reshape", self._step.ids, [-1])
            case p.Input():
                return b("Reshape", self._step.position_ids(False), [-1])
            case Convolve() | Recur() as op:
                operands = (
                    self.emitter.convert(self.values[x], x, instruction.compute)
                    for x in instruction.inputs
                )
                with b.scope("mix" if tensor.path else f"layers.{op.layer}"):
                    return self.emitter.narrowed(instruction, self.recurrent.emit(op, *operands))
            case p.WithMedia():
                shape = ("batch", "sequence", tensor.width)
                embeds = b.input("inputs_embeds", instruction.compute, shape)
                return self.emitter.narrowed(instruction, b("Reshape", embeds, [-1, tensor.width]))
            case p.Attend(layer, sinks) | PackedAttend(p.Attend(layer, sinks)):
                logits = self.emitter.weights.vector(sinks, "f32") if sinks else None
                with b.scope("attend" if tensor.path else f"layers.{layer.index}/attend"):
                    given = replace(self._projections(instruction), sinks=logits)
                    return self.emitter.narrowed(instruction, self._attention(layer, given))
        inputs = [
            self._rows(x, instruction.last_only) if x in self.values else None
            for x in instruction.inputs
        ]
        return self.emitter.emit(instruction, inputs)

    def _projections(self, instruction: Instruction) -> Projections:
        last_only = instruction.last_only
        first, *rest = (
            self.emitter.convert(self._rows(x, last_only and i == 0), x, instruction.compute)
            for i, x in enumerate(instruction.inputs)
        )
        if isinstance(op := instruction.op, PackedAttend):
            product, members = self.emitter.weights.fused(op.query, first)
            if op.norms:
                product = self.emitter.joint_norm(product, members, op.norms, instruction.compute)
            return Projections(product, packed=True, normed=bool(op.norms))
        key, value = rest or (None, None)
        return Projections(first, key, value, last_only)

    def _rows(self, tensor: p.Tensor, last_only: bool) -> Value:
        """The tensor for every token, or for each sequence's last."""
        if not last_only or self._step.single or self._plan.instructions[tensor].last_only:
            return self.values[tensor]
        if tensor not in self._last_rows:
            rows = self._b("Gather", self.values[tensor], self._step.last_rows(), name="last_rows")
            self._last_rows[tensor] = rows
        return self._last_rows[tensor]
