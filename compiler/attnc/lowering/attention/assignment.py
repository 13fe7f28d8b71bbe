"""Gives each layer the parts that serve it in each phase, from its group's schedule."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from attnc.backends.kernels import Prediction
from attnc.ir.attention import Layer
from attnc.lowering.attention.prediction import predict
from attnc.lowering.attention.schedule import GqaKernel, GroupPlan, Kernel, Write
from attnc.lowering.rules import Phase
from attnc.planning.request import Request

# How a program that serves both phases tells them apart in a layer.
#   none     it does not: they have the same parts
#   branch   an If holds the write and the kernel
#   kernels  the write is shared, and an If holds the kernel
#   select   the write is shared, both kernels run, and the one that is not wanted does little
Dispatch = Literal["none", "branch", "kernels", "select"]


@dataclass(frozen=True)
class Parts:
    """One layer in one phase. The first kernel whose `when` holds is used.

    `predicted` is what ONNX Runtime should run for the first: that of a long prompt, or of a token
    in a buffer with room to spare.
    """

    write: Write
    kernels: tuple[Kernel, ...]
    predicted: Prediction


@dataclass(frozen=True)
class LayerPlan:
    layer: Layer
    decode: Parts
    prefill: Parts
    dispatch: Dispatch

    @property
    def phases(self) -> dict[Phase, Parts]:
        return {"prefill": self.prefill, "decode": self.decode}


def assign(request: Request, planned: GroupPlan, layer: Layer, *, last_only: bool) -> LayerPlan:
    """With `last_only`, the layer attends for each row's last token alone."""
    one, several = _kernels(request, planned, layer, last_only)
    decode, prefill = (
        Parts(
            _write(planned, layer, kernels[0]),
            kernels,
            predict(request, planned, kernels[0], single=single),
        )
        for kernels, single in ((one, True), (several, last_only))
    )
    return LayerPlan(layer, decode, prefill, _dispatch(request, planned, decode, prefill))


def _kernels(
    request: Request, planned: GroupPlan, layer: Layer, last_only: bool
) -> tuple[tuple[Kernel, ...], tuple[Kernel, ...]]:
    schedule, owns = planned.schedule, layer.lender is None
    several = schedule.decode if last_only else schedule.prefill
    if planned.form == "gqa" and not owns:
        (writer,) = several
        assert isinstance(writer, GqaKernel)
        reader = replace(writer, writes=False, rotates=False, counts_pads=False)
        return (reader,), (reader,)
    one = schedule.decode if schedule.phased else several
    if not (contrib := schedule.contrib):
        return one, several
    if contrib.window and not last_only:
        several = (contrib.window, *(several if contrib.window.when else ()))
    token = (contrib.decode if owns else None) or contrib.reader
    prompt = (contrib.prefill if not last_only else None) if owns else token if last_only else None
    # Without a branch, a layer can have only one write.
    if token is None or (token != prompt and token.writes and not request.may_branch):
        return one, several
    return (token,), (prompt,) if prompt else several


def _write(planned: GroupPlan, layer: Layer, kernel: Kernel) -> Write:
    if layer.lender is not None:
        return "none"
    if isinstance(kernel, GqaKernel) and kernel.writes:
        return "kernel"
    if planned.update == "append":
        # Attention's own past leaves no room for sinks.
        apart = kernel.operator == "MatMul" or planned.sinks or planned.uses("concat_past")
        return "append" if apart else "kernel"
    return "ring" if planned.update == "ring" else "scatter"


def _dispatch(request: Request, planned: GroupPlan, decode: Parts, prefill: Parts) -> Dispatch:
    # A ring takes one token far more cheaply than several.
    rewrites_ring = prefill.write == "ring" and request.may_branch
    if decode.kernels == prefill.kernels and not rewrites_ring:
        return "none"
    if not request.may_branch:
        return "select"
    fused = any(isinstance(k, GqaKernel) for k in (*decode.kernels, *prefill.kernels))
    # In a branch of its own, one token needs no transposes, each of which is a launch.
    return "branch" if rewrites_ring or fused or request.backend.costly_launches else "kernels"
