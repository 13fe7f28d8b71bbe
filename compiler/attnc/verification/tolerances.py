"""How far right logits may lie from the reference. docs/verify.md lists the bounds."""

from __future__ import annotations

import numpy as np

from attnc.manifest import Contract
from attnc.options import DType, Quant
from attnc.verification.comparison import Comparison

# For logits up to _USUAL_LOGIT in size. Rounding errors grow with the logits, so beyond that the
# tolerance does too.
_LARGEST_ERROR: dict[DType, float] = {"f32": 1e-3, "f16": 0.15, "bf16": 1.2}
_USUAL_LOGIT = 20.0
MEAN_DIVERGENCE: dict[Quant, float] = {
    "int8": 0.05,
    "int8_fast": 0.05,
    "int4": 0.5,
    "int4_small": 0.5,
}
# Beside its own 4-bit weights, a build has int8's errors. Two things can add a share of what the
# 4 bits cost the model: a long step rounds them again, and any error may change a token's experts.
LONG_STEP, SHARE_IN_LONG_STEPS, SHARE_WITH_EXPERTS = 128, 0.5, 1.0
DIVERGENCE_ON_GRID = 0.005  # for random weights that were made to survive quantisation


# The relative error that rounding alone can give a layer's output.
NOISE = {"f32": 3e-5, "f16": 0.015, "bf16": 0.1, "int8": 0.1, "int4": 0.4}


def quant_of(contract: Contract) -> Quant:
    """The weights' quantisation. An int8 cache alone is judged as int8 weights are.

    So are 16-bit experts: rounding can swap two whose scores are close, and move a token's logits.
    """
    inexact = _has_int8_cache(contract) or swaps_experts(contract)
    return "int8" if inexact and contract["quant"] == "none" else contract["quant"]


def swaps_experts(contract: Contract) -> bool:
    """Whether that is all that keeps the build from being judged by its largest error."""
    exact = contract["quant"] == "none" and not _has_int8_cache(contract)
    return exact and bool(contract.get("experts")) and contract["dtype"] != "f32"


def _has_int8_cache(contract: Contract) -> bool:
    return any(state["dtype"] == "int8" for state in contract["states"])


def measured(comparison: Comparison, quant: Quant) -> float:
    """The largest logit error, or for quantised weights the mean KL divergence."""
    return comparison.error if quant == "none" else comparison.divergence


def tolerance(comparison: Comparison, dtype: DType, quant: Quant) -> float:
    if quant != "none":
        return MEAN_DIVERGENCE[quant]
    largest = float(np.abs(comparison.want[np.isfinite(comparison.want)]).max(initial=0))
    return _LARGEST_ERROR[dtype] * max(1.0, largest / _USUAL_LOGIT)
