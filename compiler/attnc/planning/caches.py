"""How each attention group keeps its cache. Which kernel reads it is left to lowering."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from attnc.diagnostics import AttncError, Diagnostic, raise_together, warning
from attnc.ir.attention import Group, Layer
from attnc.ir.proofs import MaskFacts
from attnc.ir.state import Update
from attnc.options import Form
from attnc.planning.decisions import Decision
from attnc.planning.forms import Choice, choose_forms, needed
from attnc.planning.latents import pair_latents
from attnc.planning.request import Request
from attnc.planning.rings import decide_rings, ring_capabilities
from attnc.planning.workarounds import Workaround, work_around


@dataclass(frozen=True)
class CachePlan:
    """`slots` is the length of each cache at full capacity. `rejected` says why each form lost.

    `latents` has the layer and the part of the one buffer of each layer that keeps only a latent.
    """

    group: Group
    layers: tuple[Layer, ...]
    facts: MaskFacts
    form: Form
    reason: str
    rejected: Mapping[Form, str]
    update: Update
    slots: int
    decisions: tuple[Decision, ...]
    workarounds: tuple[Workaround, ...]
    relies_on: tuple[str, ...]
    sinks: bool
    int8: bool
    latents: Mapping[int, tuple[int, str]]

    @property
    def owners(self) -> tuple[Layer, ...]:
        return tuple(layer for layer in self.layers if layer.lender is None)

    @property
    def plain(self) -> bool:
        """Whether Attention would be wrong, so that plain operators must stand in for it."""
        group = self.group
        capped_sinks = self.sinks and bool(group.softcap or group.scores)
        return capped_sinks or self.uses("plain_attention")

    def buffers_of(self, layer: int) -> tuple[tuple[int, str], ...]:
        """The layer and the part that name each buffer which an owner writes."""
        return (
            (self.latents[layer],) if layer in self.latents else ((layer, "key"), (layer, "value"))
        )

    def uses(self, name: str) -> bool:
        """Whether the named optimisation or workaround is in the graph."""
        chosen = (d.name for d in self.decisions if d.on)
        return name in chosen or any(w.name == name for w in self.workarounds)


def plan_caches(request: Request) -> tuple[Request, list[CachePlan], list[Diagnostic]]:
    """Also gives the request with its opset settled, which depends on the forms."""
    facts = _prove_all(request)
    choices = choose_forms(request, facts)
    request, warnings = _keep_on_device(request, choices)
    rings, slots = decide_rings(request, facts, {g: c.form for g, c in choices.items()})
    for group in facts:
        if facts[group].hides_all:
            hint = "a window counts the query's own key; leave it out for none"
            warnings.append(warning("this mask hides every key", group.at("mask"), hint))
    return (
        request,
        [_plan(request, g, facts[g], choices[g], rings[g], slots) for g in facts],
        warnings,
    )


def _prove_all(request: Request) -> dict[Group, MaskFacts]:
    facts, errors = {}, []
    for group in request.spec.model.groups:
        try:
            facts[group] = request.prove(group)
        except AttncError as failure:
            errors.append(failure)
    raise_together(errors)
    return facts


def _plan(
    request: Request, group: Group, facts: MaskFacts, choice: Choice, ring: Decision, slots: int
) -> CachePlan:
    form = choice.form
    workarounds, relied_on = work_around(request.target, group, facts, form)
    relied_on += needed(request, group, facts, form)
    relied_on += ring_capabilities(group, facts, form) if ring.on else []
    relied_on += ["int8_cache"] if request.target.int8_cache else []
    pairing, latents = pair_latents(request, group, form)
    return CachePlan(
        group=group,
        layers=tuple(layer for layer in request.spec.model.attending if layer.group is group),
        facts=facts,
        form=form,
        reason=choice.reason,
        rejected=choice.rejected,
        update="ring" if ring.on else "append" if form == "internal" else "scatter",
        slots=slots if ring.on else request.capacity,
        decisions=(ring, *pairing),
        workarounds=workarounds,
        relies_on=tuple(relied_on),
        int8=request.target.int8_cache,
        sinks=request.has_sinks(group),
        latents=latents,
    )


def _keep_on_device(
    request: Request, choices: Mapping[Group, Choice]
) -> tuple[Request, list[Diagnostic]]:
    """Step down an opset where that keeps common operators on the device, or else warn."""
    target = request.target
    if not request.backend.separate_device:
        return request, []
    older = replace(target, opset=target.opset - 1)
    needs_newer = any(choice.form in ("external", "maskless") for choice in choices.values())
    if not (target.supports("device_ops") or target.opset_stated or needs_newer):
        target = older if older.supports("device_ops") else target
    lacking = [name for name in ("device_ops", "device_small_ops") if not target.supports(name)]
    messages = [f"parts of this graph will run on the CPU: {target.lack(n)}" for n in lacking[:1]]
    span = request.spec.spans.get("ort")
    return replace(request, target=target), [warning(message, span) for message in messages]
