"""The decoder graph: the tensor program, with each `Attend` handed to its group's cache form."""

from __future__ import annotations

from collections import Counter

from attnc.emission.forms.base import CacheForm, Context, Projections
from attnc.emission.forms.external import External
from attnc.emission.forms.gqa import Gqa
from attnc.emission.forms.internal import Internal
from attnc.emission.forms.maskless import Maskless
from attnc.emission.graph import Builder, Graph, Value
from attnc.emission.step import Step
from attnc.emission.tensors import TensorEmitter, scope_of
from attnc.ir import program as p
from attnc.options import Form
from attnc.planning.plan import Plan

_FORMS: dict[Form, type[CacheForm]] = {
    "internal": Internal,
    "external": External,
    "maskless": Maskless,
    "gqa": Gqa,
}


def decoder_graph(plan: Plan) -> Graph:
    return _Decoder(plan).build()


def _needed_for_every_token(plan: Plan) -> set[p.Tensor]:
    """The tensors that cannot make do with each sequence's last token."""
    tensors = plan.model.decoder.tensors
    if plan.logits == "all":
        return set(tensors)
    needed: set[p.Tensor] = set()
    for tensor in reversed(tensors):
        if isinstance(tensor.op, p.Attend):
            needed.update(tensor.inputs[1:])
            if tensor.op.layer.group.scores or not plan.uses("last_query"):
                needed.add(tensor)
        elif isinstance(tensor.op, p.Input | p.WithMedia):
            needed.add(tensor)
        if tensor in needed:
            needed.update(tensor.inputs)
    for product in plan.storage.products.values():
        if needed.intersection(product.members):  # it cannot run on two sets of rows
            needed.update(product.members)
    return needed


class _Decoder:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._b = Builder("decoder")
        self._step = Step(self._b, plan)
        self._emitter = TensorEmitter(self._b, plan)
        context = Context(self._step)
        self._forms = {g.group: _FORMS[g.form](context, g) for g in plan.groups}
        self._every_token = _needed_for_every_token(plan)
        self._readers = Counter(x for t in plan.model.decoder.tensors for x in t.inputs)
        self._values: dict[p.Tensor, Value] = {}
        self._last_rows: dict[p.Tensor, Value] = {}

    def build(self) -> Graph:
        b, plan, program = self._b, self._plan, self._plan.model.decoder
        for tensor in program.tensors:
            if not isinstance(tensor.op, p.Constant):
                with b.scope(scope_of(tensor)):
                    self._values[tensor] = self._emit(tensor)
        with b.scope("/logits"):
            every, vocab = plan.logits == "all", plan.model.vocab
            rows = self._emitter.convert(self._rows(program.result, every), program.result, "f32")
            whole = b("Concat", b("Shape", self._step.ids), [vocab], axis=0)
            logits = b("Reshape", rows, whole if every else [-1, 1, vocab])
        b.output(logits, "logits", "f32", ("batch", "sequence" if every else 1, vocab))
        b.graph.outputs.insert(0, b.graph.outputs.pop())
        return b.finish()

    def _emit(self, tensor: p.Tensor) -> Value:
        b, every = self._b, tensor in self._every_token
        match tensor.op:
            case p.Input("tokens"):
                return b("Reshape", self._step.ids, [-1])
            case p.Input():
                return b("Reshape", self._step.position_ids(False), [-1])
            case p.WithMedia():
                dtype, shape = self._plan.target.dtype, ("batch", "sequence", tensor.width)
                rows = b("Reshape", b.input("inputs_embeds", dtype, shape), [-1, tensor.width])
                return self._from_dtype(rows, tensor)
            case p.Attend(layer):
                with b.scope("attend" if tensor.path else f"layers.{layer.index}/attend"):
                    rows = self._forms[layer.group].attend(layer, self._projections(tensor, every))
                    return self._from_dtype(rows, tensor)
            case p.Elementwise("+") if self._plan.uses("fused_residuals"):
                if fused := self._residual(tensor, every):
                    return fused
        inputs = [self._rows(x, every) if x in self._values else None for x in tensor.inputs]
        return self._emitter.emit(tensor, inputs)

    def _residual(self, tensor: p.Tensor, every: bool) -> Value | None:
        """A sum whose second term is a linear, as one Gemm. The linear's own node is pruned."""
        base, linear = tensor.inputs
        alike = base.width == linear.width and base.in_f32 == linear.in_f32 == tensor.in_f32
        if not (alike and isinstance(linear.op, p.Linear) and self._readers[linear] == 1):
            return None
        if base not in self._values or every != (linear in self._every_token):
            return None
        source, element = linear.inputs[0], self._emitter.element(linear)
        x = self._emitter.convert(self._rows(source, every), source, element)
        with self._b.scope(f"{scope_of(linear)}/residual"):
            return self._emitter.weights.linear_onto(linear, x, self._rows(base, every))

    def _projections(self, tensor: p.Tensor, every: bool) -> Projections:
        dtype = self._plan.target.dtype
        query, *rest = (
            self._emitter.convert(self._rows(source, every or i > 0), source, dtype)
            for i, source in enumerate(tensor.inputs)
        )
        key, value = rest or (None, None)
        return Projections(query, key, value, not every, self._packed(tensor) if every else None)

    def _packed(self, tensor: p.Tensor) -> Value | None:
        """The product that holds exactly Q, K and V in that order, if there is one."""
        query = tensor.inputs[0]
        if not isinstance(query.op, p.Linear) or query.in_f32 or len(tensor.inputs) == 1:
            return None
        source = query.inputs[0]
        x = self._emitter.convert(self._values[source], source, self._plan.target.dtype)
        product, members = self._emitter.weights.fused(query, x)
        return product if members == tensor.inputs else None

    def _rows(self, tensor: p.Tensor, every: bool) -> Value:
        """The tensor for every token, or for each sequence's last."""
        if every or tensor not in self._every_token:
            return self._values[tensor]
        if tensor not in self._last_rows:
            rows = self._b("Gather", self._values[tensor], self._step.last_rows(), name="last_rows")
            self._last_rows[tensor] = rows
        return self._last_rows[tensor]

    def _from_dtype(self, rows: Value, tensor: p.Tensor) -> Value:
        element = self._emitter.element(tensor)
        return rows if element == self._plan.target.dtype else self._b.cast(rows, element)
