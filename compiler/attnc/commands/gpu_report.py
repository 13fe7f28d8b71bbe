"""The report that `verify` and `bench` add when they run on a GPU."""

from __future__ import annotations

import statistics
import time
from collections.abc import Mapping
from pathlib import Path

from attnc import manifest
from attnc.backends.registry import BACKENDS
from attnc.commands.arguments import Progress, note
from attnc.commands.profile import plain_prompt, profiled
from attnc.diagnostics import AttncError
from attnc.options import Provider
from attnc.runtime.driver import Driver
from attnc.runtime.profiling import machine
from attnc.runtime.profiling.gpu_report import GpuReport, ModelOnGpu
from attnc.runtime.session import chosen_provider

_LENGTH, _TOKENS, _RUNS = 2048, 16, 3


def gpu_report(
    folders: Mapping[str, Path], provider: str | None, progress: Progress
) -> GpuReport | None:
    """None if no folder runs on a GPU. Other exporters' folders have no entry in it."""
    own = {name: path for name, path in folders.items() if (path / manifest.FILE).is_file()}
    models = []
    for name, folder in own.items():
        contract = manifest.read(folder)["contract"]
        if BACKENDS[device := chosen_provider(provider, contract["provider"])].separate_device:
            progress(note(f"timing {name} for the GPU report"))
            models.append(_measured(name, folder, contract, device))
    return GpuReport(machine.describe(), tuple(models)) if models else None


def _measured(name: str, folder: Path, contract: manifest.Contract, device: Provider) -> ModelOnGpu:
    quant = "" if contract["quant"] == "none" else f" with {contract['quant']}"
    build = f"{contract['dtype']}{quant}, capacity {contract['capacity']}"
    tokens = min(_TOKENS, contract["capacity"] // 2)
    try:
        prompt = plain_prompt(contract, min(_LENGTH, contract["capacity"] - tokens), tokens)
        figures = _timed(folder, prompt, tokens, device)
        profile = profiled(folder, prompt, 1, device, None, room=len(prompt) + tokens)
    except AttncError as refusal:  # that is the most useful thing to report
        problem = refusal.diagnostics[0]
        return ModelOnGpu(name, build, problem="; ".join([problem.message, *problem.notes]))
    return ModelOnGpu(name, build, len(prompt), *figures, profile.kernels, len(profile.transfers))


def _timed(
    folder: Path, prompt: list[int], tokens: int, device: Provider
) -> tuple[float, float, int | None]:
    """The median seconds of the prompt and of a token, and the GPU memory that they took."""

    def seconds(row: list[int]) -> float:
        start = time.perf_counter()
        driver.step([row])
        return time.perf_counter() - start

    before = machine.device_memory()
    driver = Driver(folder, provider=device, max_length=len(prompt) + tokens)
    prefills, decodes = [], []
    for _ in range(_RUNS):
        driver.reset()
        prefills.append(seconds(prompt))
        decodes += [seconds(prompt[:1]) for _ in range(tokens)]
    after = machine.device_memory()
    memory = None if before is None or after is None else max(after - before, 0)
    return statistics.median(prefills), statistics.median(decodes), memory
