"""How the graph finds where a step stands, and what it checks."""

from __future__ import annotations

from dataclasses import dataclass

from attnc.options import Logits
from attnc.planning.request import Request


@dataclass(frozen=True)
class StepPlan:
    """Without `checks`, no step checks its data.

    With `fills_rows`, each row of a step of one token has that token, whatever the mask's last
    column says. With `left_padding`, pads may stand anywhere in a step. With `lean`, a step of one
    token takes its place from the mask's sum, and checks nothing.
    """

    checks: bool
    fills_rows: bool
    left_padding: bool = False
    lean: bool = False


def plan_step(request: Request, logits: Logits, *, engine: bool) -> StepPlan:
    """`engine` says whether genai's Engine can drive the model."""
    raises = request.backend.checks_indices
    return StepPlan(
        # Where no index is checked, they would be replayed for nothing.
        checks=raises or not request.needs("graph_capture"),
        # The Engine ends a short row's mask in zeros, though each row has a token. A graph that
        # cannot refuse that mask takes it.
        fills_rows=logits == "all" and (engine or not raises),
    )
