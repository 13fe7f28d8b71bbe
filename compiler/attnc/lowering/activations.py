"""Recognises the activations that the fused operator for experts has."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Literal

from attnc.ir import program as p

_MOST_STEPS = 32  # none of them takes more, and this bounds the search
_GATE, _UP = ("gate",), ("up",)

# A number, an input, or an operation's name and its operands.
_Tree = float | tuple[object, ...]


@dataclass(frozen=True)
class KnownActivation:
    """`swiglu` is `g * sigmoid(alpha * g) * (u + beta)`, with g at most `limit` and u within it.

    `geglu` is `gelu_tanh(gate) * up`, and `relu2` is `relu(up)` squared.
    """

    name: Literal["swiglu", "geglu", "relu2"]
    alpha: float | None = None
    beta: float | None = None
    limit: float | None = None


def recognise(program: p.Program, *, gated: bool) -> KnownActivation | None:
    """The order of factors and terms does not matter. Anything else that differs gives None."""
    if len(program.tensors) > _MOST_STEPS:
        return None
    trees: dict[p.Tensor, _Tree] = {}
    for tensor in program.tensors:
        tree = trees[tensor] = _tree(tensor, [trees[x] for x in tensor.inputs])
    if not gated:
        squared = _apply("*", _apply("relu", _UP), _apply("relu", _UP))
        return KnownActivation("relu2") if tree == squared else None
    if tree == _apply("*", _apply("gelu_tanh", _GATE), _UP):
        return KnownActivation("geglu")
    numbers = [t.op.value for t in program.tensors if isinstance(t.op, p.Constant)]
    known = [number for number in numbers if isinstance(number, float)]
    candidates = (
        KnownActivation("swiglu", alpha, beta, limit)
        for alpha in (1.0, *known)
        for beta in (0.0, *known)
        for limit in (None, *(number for number in known if number > 0))
    )
    return next((candidate for candidate in candidates if _swiglu(candidate) == tree), None)


def _swiglu(known: KnownActivation) -> _Tree:
    gate: _Tree = _GATE
    up: _Tree = _UP
    if known.limit:
        gate = _apply("min", gate, known.limit)
        up = _apply("min", _apply("max", up, -known.limit), known.limit)
    sigmoid = _apply("sigmoid", _apply("*", gate, known.alpha or 0.0))
    return _apply("*", gate, sigmoid, _apply("+", up, known.beta or 0.0))


def _tree(tensor: p.Tensor, operands: list[_Tree]) -> _Tree:
    match tensor.op:
        case p.Input(name):
            return (name,)
        case p.Constant(float(number)):
            return number
        case p.Activation("silu"):
            return _apply("*", operands[0], _apply("sigmoid", operands[0]))
        case p.Activation(function) | p.Elementwise(function):
            return _apply(function, *operands)
    return (tensor,)


def _apply(name: str, *operands: _Tree) -> _Tree:
    """Sums and products are flattened, and lose their order and their neutral numbers."""
    if name not in ("+", "*", "min", "max"):
        return name, frozenset(enumerate(operands))
    parts: Counter[object] = Counter()
    for operand in operands:
        match operand:
            case (inner, frozenset(counted)) if inner == name:
                parts.update(dict(counted))
            case _ if operand != {"+": 0, "*": 1}.get(name):
                parts[operand] += 1
    if parts.total() == 1:
        (only,) = parts
        assert isinstance(only, float | tuple)
        return only
    return name, frozenset(parts.items())
