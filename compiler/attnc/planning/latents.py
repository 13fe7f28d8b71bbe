"""Stores a latent once, though attention reads it as both key and value.

genai allocates caches only as a key and a value of one size. So two layers share a pair: the first
keeps its latent in its own key, and the second in the first's value.
"""

from __future__ import annotations

from attnc.diagnostics import error
from attnc.ir.attention import Group
from attnc.ir.program import Attend
from attnc.options import Form
from attnc.planning.decisions import Decision, decide
from attnc.planning.request import Request

PAIRED_LATENTS = "paired_latents"


def pair_latents(
    request: Request, group: Group, form: Form
) -> tuple[list[Decision], dict[int, tuple[int, str]]]:
    """The decision, if there is one to make, and each paired layer's buffer."""
    ops = (tensor.op for tensor in request.spec.model.decoder.tensors)
    attends = (op for op in ops if isinstance(op, Attend) and op.layer.group is group)
    latent = [op.layer.index for op in attends if op.latent]
    if latent and request.target.int8_cache:
        raise error(
            f"group `{group.name}` caches a latent, which cannot be int8",
            group.span,
            "leave out `cache_dtype`: a latent is small already",
        )
    if len(latent) < 2:
        return [], {}
    decision = decide(
        request,
        PAIRED_LATENTS,
        "two layers share a key and a value buffer, so each latent is stored once",
        (form in ("internal", "gqa"), "this form's operator writes a key and a value of its own"),
    )
    latents: dict[int, tuple[int, str]] = {}
    if decision.on:
        for first, second in zip(latent[::2], latent[1::2], strict=False):
            latents |= {first: (first, "key"), second: (first, "value")}
    return [decision], latents
