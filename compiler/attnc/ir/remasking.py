"""A model whose masks say something else of blocks of tokens."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar, cast

from attnc.ir import masks
from attnc.ir.model import Model
from attnc.ir.program import Attend, Program, Tensor

_Node = TypeVar("_Node", bound=masks.Expression)


def with_runs(model: Model, change: Callable[[masks.Runs], masks.Predicate]) -> Model:
    """`change` gives what stands for "the query and the key lie in one such run"."""

    def changed(node: _Node) -> _Node:
        if isinstance(node, masks.SameBlock) and isinstance(node.blocks, masks.Runs):
            return cast(_Node, change(node.blocks))
        parts = {k: v for k, v in vars(node).items() if isinstance(v, masks.Expression)}
        changes: dict[str, Any] = {name: changed(part) for name, part in parts.items()}
        return replace(node, **changes)

    groups = {
        g: replace(g, mask=changed(g.mask), bias=g.bias and changed(g.bias)) for g in model.groups
    }
    attending = {old.index: replace(old, group=groups[old.group]) for old in model.attending}
    copies: dict[Tensor, Tensor] = {}
    for tensor in model.decoder.tensors:
        op = tensor.op
        if isinstance(op, Attend):
            op = replace(op, layer=attending[op.layer.index])
        copies[tensor] = replace(tensor, op=op, inputs=tuple(copies[x] for x in tensor.inputs))
    layers = tuple(attending.get(layer.index, layer) for layer in model.layers)
    return replace(model, layers=layers, decoder=Program(tuple(copies.values())))
