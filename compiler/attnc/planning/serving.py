"""Whether genai's Engine and its speculative decoding can drive a model."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from attnc.diagnostics import error
from attnc.ir import masks
from attnc.options import Logits, Need
from attnc.planning.caches import CachePlan
from attnc.planning.request import Request

SERVING: tuple[Need, ...] = ("engine", "speculation")


def serving_abilities(
    request: Request, groups: Sequence[CachePlan], logits: Logits
) -> dict[Need, str | None]:
    """Each one's obstacle, if it has any. Raises `AttncError` if the spec needs such a one."""
    abilities = {need: next(_obstacles(need, request, groups, logits), None) for need in SERVING}
    for need, obstacle in abilities.items():
        if obstacle and request.needs(need):
            raise error(f"the spec needs `{need}`, but {obstacle}", request.spec.spans.get("needs"))
    return abilities


def _obstacles(
    need: Need, request: Request, groups: Sequence[CachePlan], logits: Logits
) -> Iterator[str]:
    """Those that no setting removes come first."""
    model, updates = request.spec.model, {planned.update for planned in groups}
    if any(state.update == "replace" for state in model.states):
        yield "genai offers it to no model with recurrent state"
    if model.media:
        yield "genai offers it only to text models, such as a build with `--text-only`"
    if need == "speculation" and any(isinstance(kind, masks.Runs) for kind in model.blocks):
        yield "a guess may end inside a block of tokens"
    if any(group.scores for group in model.groups):
        yield "it has not been tested with score outputs"
    if request.io != "genai":
        yield "genai cannot drive `--io explicit`"
    if not request.target.supports(f"genai_{need}"):
        yield request.target.lack(f"genai_{need}")
    if request.needs("graph_capture"):
        yield "it has not been tested with `graph_capture`"
    if not request.needs(need) and (need == "engine" or logits == "last" or "ring" in updates):
        yield f"the graph is built for it only with `--need {need}`"
    if logits == "last":
        yield "`--logits last` leaves out logits that genai reads"
    if need == "engine" and "append" in updates:
        yield "the Engine cannot batch a growing cache, which `beams` and the internal form have"
    if need == "speculation" and "append" in updates:
        yield "a second turn corrupts a growing cache, which `beams` and the internal form have"
