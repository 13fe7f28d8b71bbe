"""What would make a finished build better, and the commands for it."""

from __future__ import annotations

import shlex
from collections.abc import Iterator

from attnc.lowering.plan import Plan
from attnc.options import DTYPE_BYTES, Options

_WORTH_SAVING = 0.2  # of the bytes that a token reads
_FLAGS = ("target", "quant", "weights", "adapter", "scales")


def advice(plan: Plan, options: Options) -> Iterator[str]:
    target, storage = plan.target, plan.storage
    given = ((f"--{name}", value) for name in _FLAGS if (value := options.get(name)))
    flags = [word for pair in given for word in pair]
    command = f"`{shlex.join(map(str, ['attnc', 'calibrate', plan.spec.path, *flags]))}`"
    if plan.backend.costly_launches:  # no gain has been measured there
        return
    if storage.rounded_to_4_bits and not storage.calibrated:
        yield (
            "Calibration takes a third or more off the error of 4-bit weights: "
            f"run {command}, and compile again."
        )
    if target.quant != "none" and not target.int8_cache and "gqa" in plan.relies_on:
        cache = sum(plan.cache_bytes(planned) for planned in plan.groups)
        saved = cache * (1 - 1 / DTYPE_BYTES[target.cache_dtype]) / (cache + storage.bytes)
        if saved >= _WORTH_SAVING and target.supports("gqa_int8"):
            first = "" if storage.calibrated else f"run {command}, and "
            yield (
                f"With an int8 cache, a token at {plan.capacity} reads {saved:.0%} fewer bytes: "
                f"{first}compile with `--cache-dtype int8`."
            )
