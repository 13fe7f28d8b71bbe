"""An `attention` block to a checked group."""

from __future__ import annotations

from collections.abc import Callable

from attnc import limits
from attnc.diagnostics import error
from attnc.frontend.blocks.fields import Fields
from attnc.frontend.builtins.formulas import as_mask, as_term
from attnc.frontend.evaluator import Evaluator
from attnc.frontend.kinds import POSITIVE, Given, instance, optional, whole
from attnc.frontend.modules import File
from attnc.frontend.values import Function
from attnc.ir import masks
from attnc.ir.attention import Group, Rotation
from attnc.options import SCORES
from attnc.syntax import tree

HEAD_DIM = whole(1, limits.HEAD_DIM)
_HEADS = whole(1, limits.HEADS)
_ROTATION = optional(instance("a rotation, or a function that gives one", Rotation))


def read_group(
    evaluator: Evaluator, file: File, block: tree.Block, resize: Callable[[int], int]
) -> Group:
    """`resize` gives the head size to use in place of the one that is written."""
    fields = Fields(evaluator, file, block)
    heads = fields.get("heads", _HEADS)
    kv_heads = fields.get("kv_heads", _HEADS) or heads
    written = fields.get("head_dim", HEAD_DIM)
    head_dim = written and resize(written)
    scale, softcap = fields.get("scale", POSITIVE), fields.get("softcap", POSITIVE)
    mask, bias = fields.read("mask", as_mask), fields.read("bias", as_term)
    scores = fields.word("scores", "kind of scores", SCORES)
    rope = None
    if written and head_dim:
        rope = fields.read("rope", lambda given, _: _rotation(evaluator, given, written, head_dim))
    if heads and kv_heads and heads % kv_heads:
        divisors = ", ".join(str(n) for n in range(1, heads + 1) if heads % n == 0)
        message = f"{kv_heads} KV heads do not divide {heads} heads"
        fields.errors.append(error(message, fields.spans["kv_heads"], f"write one of {divisors}"))
    for name, formula in (("mask", mask), ("bias", bias)):
        nodes = masks.walk(formula.node) if formula else ()
        fewest = min((len(n.values) for n in nodes if isinstance(n, masks.PerHead)), default=None)
        if heads and fewest and fewest < heads:
            message = f"this {name} has numbers for {fewest} heads, but the group has {heads}"
            fields.errors.append(error(message, fields.spans[name]))
    fields.stop_if_any()
    assert heads and kv_heads and head_dim and mask
    return Group(
        name=block.name.text,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        scale=float(scale or head_dim**-0.5),
        softcap=float(softcap) if softcap else None,
        rope=rope,
        mask=mask.node,
        bias=bias.node if bias else None,
        scores=scores,
        span=block.name.span,
        spans=fields.spans,
    )


def _rotation(evaluator: Evaluator, given: Given, written: int, head_dim: int) -> Rotation | None:
    if isinstance(function := given.value, Function):
        given = Given(evaluator.apply(function, [head_dim], given.span), given.span)
        if isinstance(given.value, Function):
            hint = f"call it with its arguments: `{function.name}(...)`"
            raise error(f"`{function.name}` does not give a rotation by itself", given.span, hint)
    rotation = _ROTATION.take(given, "`rope`")
    if rotation is None:
        return None
    if (turned := 2 * len(rotation.frequencies)) > written:
        raise error(f"this rotation turns {turned} elements, but a head has {written}", given.span)
    if head_dim % rotation.parts:
        raise error(f"{rotation.parts} parts do not divide a head of {head_dim}", given.span)
    # Frequencies that were listed for the written size must still fit a shrunk head.
    return rotation.shortened(head_dim // 2)
