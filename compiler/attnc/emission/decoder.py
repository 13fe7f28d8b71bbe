"""The decoder graph: the tensor program, with each `Attend` handed to its group's cache form."""

from __future__ import annotations

from dataclasses import replace

from attnc.emission.forms.base import CacheForm, Context, FixedForm, Projections
from attnc.emission.forms.contrib import Contrib
from attnc.emission.forms.external import External
from attnc.emission.forms.gqa import Gqa
from attnc.emission.forms.internal import Internal
from attnc.emission.forms.maskless import Maskless
from attnc.emission.graph import Builder, Graph, Value
from attnc.emission.int8_cache import Scaling
from attnc.emission.ops.recurrent import Recurrent
from attnc.emission.ops.tensors import TensorEmitter, scope_of
from attnc.emission.static.attention import StaticAttention
from attnc.emission.step import Step
from attnc.ir import program as p
from attnc.ir.attention import Layer
from attnc.ir.recurrent import Convolve, Recur
from attnc.lowering.plan import GroupPlan, Plan
from attnc.lowering.program import Instruction, PackedAttend
from attnc.options import Form

_FORMS: dict[Form, type[CacheForm]] = {
    "internal": Internal,
    "external": External,
    "maskless": Maskless,
    "gqa": Gqa,
}


def decoder_graph(plan: Plan) -> Graph:
    return _Decoder(plan).build()


def _form(context: Context, planned: GroupPlan) -> CacheForm:
    form = (StaticAttention if planned.schedule.static else _FORMS[planned.form])(context, planned)
    if not planned.schedule.contrib:
        return form
    assert isinstance(form, FixedForm)
    return Contrib(context, planned, form)


class _Decoder:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._b = Builder("decoder")
        self._step = Step(self._b, plan)
        self._emitter = TensorEmitter(self._b, plan)
        context = Context(self._step)
        self._forms = {planned.group: _form(context, planned) for planned in plan.groups}
        self._recurrent = Recurrent(self._step, self._emitter.weights)
        self._values: dict[p.Tensor, Value] = {}
        self._last_rows: dict[p.Tensor, Value] = {}

    def build(self) -> Graph:
        b, plan, program = self._b, self._plan, self._plan.model.decoder
        for tensor in program.tensors:
            if not isinstance(tensor.op, p.Constant):
                with b.scope(scope_of(tensor)):
                    self._values[tensor] = self._emit(plan.instructions[tensor])
        self._recurrent.pass_on_unread()
        with b.scope("/logits"):
            every, vocab = plan.logits == "all", plan.model.vocab
            rows = self._rows(program.result, not every)
            # The Cast comes last, since a Reshape into an output is a copy.
            rows = b("Reshape", rows, self._step.row_shape(vocab) if every else [-1, 1, vocab])
            logits = self._emitter.convert(rows, program.result, "f32")
        b.output(logits, "logits", "f32", ("batch", "sequence" if every else 1, vocab))
        b.graph.outputs.insert(0, b.graph.outputs.pop())
        return b.finish()

    def _emit(self, instruction: Instruction) -> Value:
        b, tensor = self._b, instruction.tensor
        match instruction.op:
            case p.Input("tokens"):
                return b("Reshape", self._step.ids, [-1])
            case p.Input():
                return b("Reshape", self._step.position_ids(False), [-1])
            case Convolve() | Recur() as op:
                operands = (
                    self._emitter.convert(self._values[x], x, instruction.compute)
                    for x in instruction.inputs
                )
                with b.scope("mix" if tensor.path else f"layers.{op.layer}"):
                    return self._emitter.narrowed(instruction, self._recurrent.emit(op, *operands))
            case p.WithMedia():
                shape = ("batch", "sequence", tensor.width)
                embeds = b.input("inputs_embeds", instruction.compute, shape)
                return self._emitter.narrowed(instruction, b("Reshape", embeds, [-1, tensor.width]))
            case p.Attend(layer, sinks) | PackedAttend(p.Attend(layer, sinks)):
                logits = self._emitter.weights.vector(sinks, "f32") if sinks else None
                with b.scope("attend" if tensor.path else f"layers.{layer.index}/attend"):
                    given = replace(self._projections(instruction), sinks=logits)
                    return self._emitter.narrowed(instruction, self._attend(layer, given))
        inputs = [
            self._rows(x, instruction.last_only) if x in self._values else None
            for x in instruction.inputs
        ]
        return self._emitter.emit(instruction, inputs)

    def _attend(self, layer: Layer, given: Projections) -> Value:
        form = self._forms[layer.group]
        if not form.planned.int8:
            return form(layer, given)
        scaling = Scaling(self._b, self._plan, layer)
        query, key, value = scaling.inputs(given.query, given.key, given.value, given.packed)
        return scaling.result(form(layer, replace(given, query=query, key=key, value=value)))

    def _projections(self, instruction: Instruction) -> Projections:
        last_only = instruction.last_only
        first, *rest = (
            self._emitter.convert(self._rows(x, last_only and i == 0), x, instruction.compute)
            for i, x in enumerate(instruction.inputs)
        )
        if isinstance(instruction.op, PackedAttend):
            product, _ = self._emitter.weights.fused(instruction.op.query, first)
            return Projections(product, packed=True)
        key, value = rest or (None, None)
        return Projections(first, key, value, last_only)

    def _rows(self, tensor: p.Tensor, last_only: bool) -> Value:
        """The tensor for every token, or for each sequence's last."""
        if not last_only or self._plan.instructions[tensor].last_only:
            return self._values[tensor]
        if tensor not in self._last_rows:
            rows = self._b("Gather", self._values[tensor], self._step.last_rows(), name="last_rows")
            self._last_rows[tensor] = rows
        return self._last_rows[tensor]
