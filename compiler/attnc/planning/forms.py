"""Which cache forms are legal for a group, and which of them `auto` takes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import get_args

from attnc.backends.kernels import WIDEST_FLASH_HEAD, Call
from attnc.diagnostics import AttncError, Span, error
from attnc.ir import masks
from attnc.ir.attention import Group
from attnc.ir.proofs import MaskFacts
from attnc.options import Form
from attnc.planning.request import Request

_GQA_HEAD_MULTIPLE = 8
_SCORES_NEED_A_MASK = "the group asks for its scores, which need an explicit mask"


@dataclass(frozen=True)
class Choice:
    form: Form
    reason: str
    rejected: Mapping[Form, str]


def choose_forms(request: Request, facts: Mapping[Group, MaskFacts]) -> dict[Group, Choice]:
    """A form for each group. Internal and fixed-buffer groups never mix."""
    obstacles = {
        group: {form: _obstacle(request, group, proved, form) for form in get_args(Form)}
        for group, proved in facts.items()
    }
    asked = request.spec.cache.form
    if asked != "auto" and any(found[asked] for found in obstacles.values()):
        raise _refusal(request, asked, facts, obstacles)
    choices = {}
    for group, found in obstacles.items():
        form, reason, loser = (
            _best(request, group, found) if asked == "auto" else (asked, "as asked", {})
        )
        rejected = {
            other: obstacle or loser.get(other, "not asked for")
            for other, obstacle in found.items()
            if other != form
        }
        choices[group] = Choice(form, reason, rejected)
    return choices


def needed(request: Request, group: Group, facts: MaskFacts, form: Form) -> list[str]:
    """The capabilities without which a form cannot be right, workarounds or not."""
    match form:
        case "internal":
            return ["attention"]
        case "external":
            return ["tensor_scatter", "nonpad"]
        case "maskless":
            softcap = ["softcap_mask"] if group.softcap else []
            return ["causal_nonpad", "tensor_scatter", "nonpad", "attention_dtype", *softcap]
    biased = gqa_takes_bias(group, facts)
    used = {
        "gqa": True,
        "gqa_bias": biased,
        "gqa_bidirectional": facts.looks_ahead,
        "gqa_window": not biased and facts.reach < request.capacity,
        "gqa_shared_kv": request.borrows(group),
        "gqa_large_head": group.head_dim > WIDEST_FLASH_HEAD,
    }
    return [name for name, is_used in used.items() if is_used]


def gqa_takes_bias(group: Group, facts: MaskFacts) -> bool:
    """Whether the mask is more than GroupQueryAttention's own causal rule and window."""
    blocks = masks.blocks_of(group.mask) and not facts.causal
    return bool(group.bias or blocks or not facts.fills_reach)


def maskless_call(group: Group) -> Call:
    """The group's Attention node over a fixed buffer, with no mask and several queries."""
    return Call(
        heads=group.heads,
        kv_heads=group.kv_heads,
        head_dim=group.head_dim,
        single_query=False,
        mask=False,
        nonpad=True,
        past=False,
        aligned=True,
        softcap=group.softcap is not None,
        scores=group.scores is not None,
    )


def _obstacle(request: Request, group: Group, facts: MaskFacts, form: Form) -> str | None:
    if inexpressible := _inexpressible(request, group, facts, form):
        return inexpressible[1]
    if unmet := _unmet_need(request, form):
        return unmet
    names = needed(request, group, facts, form)
    lacking = [name for name in names if not request.target.supports(name)]
    return request.target.lack(lacking[0]) if lacking else None


def _unmet_need(request: Request, form: Form) -> str | None:
    if form != "internal" and request.needs("beams"):
        return "the spec needs `beams`, and genai's beam search cannot use fixed buffers"
    if form == "internal" and request.needs("graph_capture"):
        return "the spec needs `graph_capture`, and a growing cache changes shape on every step"
    if form == "internal" and request.needs("rewind") and request.against_growing_rewind:
        return f"the spec needs `rewind`, and {request.against_growing_rewind}"
    if form in ("internal", "gqa") and request.io == "explicit":
        return "`--io explicit` feeds write indices, which this form cannot take"
    if form in ("internal", "gqa") and request.target.int8_cache:
        return "the target asks for an int8 cache, and this form keeps floats"
    if form == "gqa" and request.target.contrib is False:
        return "it is a contrib operator, and the target has `contrib = false`"
    return None


def _inexpressible(
    request: Request, group: Group, facts: MaskFacts, form: Form
) -> tuple[str, str] | None:
    """The group's field that the form cannot express, and why."""
    if form == "maskless" and group.scores:
        return "scores", _SCORES_NEED_A_MASK
    if form == "maskless" and not facts.causal:
        shown = facts.difference or "it is too intricate to prove equal to `causal`"
        return "mask", f"the mask is more than plain `causal`: {shown}"
    if form == "maskless" and group.bias:
        return "bias", "the group has a bias"
    if form == "maskless" and group.softcap and request.has_sinks(group):
        return "softcap", "Attention would cap the sinks too"
    biased = gqa_takes_bias(group, facts) and not request.backend.gqa_bias_with_sinks
    if form == "gqa" and biased and request.has_sinks(group):
        return "mask", f"on {request.backend.label} it takes either a bias or sinks"
    return gqa_cannot_express(group, facts) if form == "gqa" else None


def gqa_cannot_express(group: Group, facts: MaskFacts) -> tuple[str, str] | None:
    """The group's field that GroupQueryAttention cannot express on any provider, and why."""
    if group.scores:
        return "scores", _SCORES_NEED_A_MASK
    if group.head_dim % _GQA_HEAD_MULTIPLE:
        return "head_dim", f"its head size must be a multiple of {_GQA_HEAD_MULTIPLE}"
    if not facts.sees_self:
        return "mask", "a query may see no key, for which GroupQueryAttention defines no result"
    return None


def _best(
    request: Request, group: Group, obstacles: Mapping[Form, str | None]
) -> tuple[Form, str, dict[Form, str]]:
    """The winner, why it won, and why each legal form lost."""
    lost: dict[Form, str] = {"gqa": "it is a baseline, used only on request"}
    off_device = request.backend.separate_device and not request.target.supports("device_ops")
    if obstacles["external"] or (off_device and not obstacles["internal"]):
        if obstacles["internal"]:
            raise _no_form(request, obstacles)
        lost["external"] = lost["maskless"] = (
            request.target.lack("device_ops") if off_device else ""
        )
        return "internal", f"no fixed buffers: {obstacles['external'] or lost['external']}", lost
    lost["internal"] = "it copies the whole cache on every step"
    if obstacles["maskless"]:
        return "external", f"not maskless: {obstacles['maskless']}", lost
    preferred = request.backend.prefer(request.target, maskless_call(group))
    lost["maskless" if preferred.form == "external" else "external"] = preferred.other
    return preferred.form, preferred.reason, lost


def _no_form(request: Request, obstacles: Mapping[Form, str | None]) -> AttncError:
    conflict = _unmet_need(request, "internal") and _unmet_need(request, "external")
    return error(
        "no cache form meets everything that is asked",
        request.spec.spans.get("needs"),
        "drop a need" if conflict else "drop a need, or pin a newer release",
        [f"{form}: {obstacles[form]}" for form in ("internal", "external")],
    )


def _refusal(
    request: Request,
    form: Form,
    facts: Mapping[Group, MaskFacts],
    obstacles: Mapping[Group, Mapping[Form, str | None]],
) -> AttncError:
    group = next(group for group, found in obstacles.items() if found[form])
    layer = next(la for la in request.spec.model.attending if la.group is group)
    working = [
        other
        for other in ("external", "internal")
        if not any(found[other] for found in obstacles.values())
    ]
    if not working:
        return _no_form(request, obstacles[group])
    reason, spans = obstacles[group][form], request.spec.spans
    if inexpressible := _inexpressible(request, group, facts[group], form):
        span: Span | None = group.at(inexpressible[0])
    else:
        names, target = needed(request, group, facts[group], form), request.target
        fields = [target.to_blame(name) for name in names if not target.supports(name)]
        span = spans.get("form") or spans.get("needs" if _unmet_need(request, form) else fields[0])
    return error(
        f"layer {layer.index} (`{group.name}`) cannot take the {form} form: {reason}",
        span,
        f"the {working[0]} form works here; or let `auto` choose",
    )
