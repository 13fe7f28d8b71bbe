"""Optimisations as named decisions, each with the reason that it is on or off."""

from __future__ import annotations

from dataclasses import dataclass

from attnc.planning.request import Request

# (whether it applies, what to say if it does)
Obstacle = tuple[object, str]

NOT_CONTRIB = "it is a contrib operator, which `--contrib` allows"


@dataclass(frozen=True)
class Decision:
    """A named optimisation, and why it is on or off."""

    name: str
    on: bool
    reason: str


def decide(request: Request, name: str, benefit: str, *obstacles: Obstacle) -> Decision:
    """On, unless an obstacle applies or the user switched it off."""
    reasons = [reason for applies, reason in obstacles if applies]
    if name in request.without:
        reasons.append("switched off with --without")
    return Decision(name, not reasons, reasons[0] if reasons else benefit)


def lacks(request: Request, *capabilities: str) -> list[Obstacle]:
    target = request.target
    return [(True, target.lack(name)) for name in capabilities if not target.supports(name)]


def without_contrib(request: Request) -> Obstacle:
    """A rule's last obstacle, so that it is the reason only where nothing else is against it."""
    return not request.contrib, NOT_CONTRIB
