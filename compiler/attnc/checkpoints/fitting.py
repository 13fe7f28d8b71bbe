"""Fits a plan to what only its checkpoint and that checkpoint's calibration can tell."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from attnc.checkpoints import scales
from attnc.checkpoints.adapters import open_weights
from attnc.checkpoints.outliers import outliers
from attnc.diagnostics import error, warning
from attnc.ir.program import Weight
from attnc.lowering.int8_cache import scales_file, with_scales
from attnc.lowering.mlps import mlps
from attnc.lowering.plan import Plan
from attnc.lowering.storage_plan import Findings, refitted

# The mean KL beyond which an int8 cache is refused: half of what `verify` allows, since it is
# measured on the very text that made the scales.
MOST_CACHE_DIVERGENCE = 0.025


def fitted(plan: Plan, checkpoint: Path) -> Plan:
    """With the scales of its int8 cache, and its quantised weights laid out to suit the data."""
    plan, mean_squares = _calibrated(plan, checkpoint)
    if not (coarse := plan.storage.coarse):
        return plan
    ups = {up for before, _ in mlps(plan.model.decoder) for up in before}
    parts = [part for matrix in coarse for part in matrix.parts if part.weight in ups]
    findings = Findings(outliers(open_weights(checkpoint, plan.model), parts), mean_squares)
    return replace(plan, storage=refitted(plan.storage, plan.model, findings))


def _calibrated(plan: Plan, checkpoint: Path) -> tuple[Plan, Mapping[Weight, Sequence[float]]]:
    path, model, rounded = plan.scales_file, plan.model, plan.storage.rounded_to_4_bits
    int8_cache = any(planned.int8 for planned in plan.groups)
    if not (int8_cache or rounded):
        return plan, {}
    found, problem = None, f"there is no `{path}`"
    if path.exists():
        found = scales.read_calibration(path)
        if found.checkpoint != scales.checkpoint_digest(checkpoint, model):
            found, problem = None, f"the scales in `{path}` were made from another checkpoint"
    if int8_cache:
        if not found:
            message = problem if path.exists() else f"an int8 cache needs scales, and {problem}"
            raise error(message, plan.spec.spans.get("cache_dtype"), scales.AGAIN)
        require_faithful_cache(plan, found)
        plan = with_scales(plan, scales.cache_scales(path, found, model))
    elif not found and (path.exists() or path != scales_file(plan.spec.path, None)):
        told = warning(f"the weights are not calibrated, since {problem}", hint=scales.AGAIN)
        plan = replace(plan, warnings=(*plan.warnings, told))
    return plan, scales.mean_squares(path, found, model) if found and rounded else {}


def require_faithful_cache(plan: Plan, found: scales.Calibration) -> None:
    if (found.cache_divergence or 0) > MOST_CACHE_DIVERGENCE:
        raise error(
            f"an int8 cache changes this model's predictions: calibration measured a mean KL of "
            f"{found.cache_divergence:.2g}, and {MOST_CACHE_DIVERGENCE} is the most that is right",
            plan.spec.spans.get("cache_dtype"),
            "keep the cache in floats; a large bias in the keys leaves int8 too few steps",
        )
