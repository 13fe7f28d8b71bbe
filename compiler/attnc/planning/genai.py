"""What a model asks of onnxruntime-genai, and whether the pinned release can drive it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from attnc.diagnostics import Diagnostic, warning
from attnc.options import LOGITS, Logits, choose
from attnc.planning.caches import CachePlan
from attnc.planning.request import Request
from attnc.planning.serving import SERVING
from attnc.targets.table import NAMES


def settle_logits(request: Request, asked: str | None) -> tuple[Logits, list[Diagnostic]]:
    if asked is not None:
        return choose("logits", asked, LOGITS), []
    if request.needs("scoring") or any(map(request.needs, SERVING)):
        return "all", []
    if request.io == "explicit" or request.target.supports("genai_last_logits"):
        return "last", []
    message = f"the model gives logits for every token: {request.target.lack('genai_last_logits')}"
    return "all", [warning(message, hint="`--logits last` suits attnc's own driver")]


def genai_needs(
    request: Request, groups: Sequence[CachePlan], logits: Logits
) -> tuple[list[str], list[Diagnostic]]:
    """The genai capabilities that the model uses, and a warning for each that the pin lacks."""
    if request.io == "explicit":
        return [], []
    model, target = request.spec.model, request.target
    captures = request.needs("graph_capture") and request.backend.capture_option
    owners = {state.layer for state in model.states if state.update == "append"}
    used = {
        "genai_last_logits": logits == "last",
        "genai_cacheless_layers": len(owners) < len(model.layers) or any(p.latents for p in groups),
        "genai_recurrent_state": bool(model.replaced_states),
        "genai_recurrent_capture": bool(model.replaced_states and captures),
        "genai_head_size_per_layer": len({group.head_dim for group in model.groups}) > 1,
        "genai_kv_heads_per_layer": len({group.kv_heads for group in model.groups}) > 1,
        "genai_short_buffers": any(planned.update == "ring" for planned in groups),
        **{f"genai_{need}": request.needs(need) for need in SERVING},
    }
    names = [name for name, is_used in used.items() if is_used]
    shapes = Counter(part for part, _ in {(s.part, s.shape) for s in model.replaced_states})
    uneven = sorted(part for part, count in shapes.items() if count > 1)
    problems = [f"it needs every layer's `{part}` to have one shape" for part in uneven]
    if model.media and (name := f"genai_type_{model.media.genai_type}") in NAMES:
        names.append(name)
    elif model.media:
        problems.append(f"attnc knows no release with the type `{model.media.genai_type}`")
    problems += [target.lack(name) for name in names if not target.supports(name)]
    span = request.spec.spans.get("genai") or request.spec.spans.get("ort")
    hint = "pin a newer release, or run it on plain onnxruntime with attnc.Driver"
    return names, [warning(f"genai cannot drive this model: {p}", span, hint) for p in problems]
