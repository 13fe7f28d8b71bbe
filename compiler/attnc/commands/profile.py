"""`attnc profile`: what ONNX Runtime really did with a compiled model."""

from __future__ import annotations

import tempfile
from pathlib import Path

from attnc import manifest
from attnc.backends.registry import BACKENDS
from attnc.commands.arguments import require_positive
from attnc.diagnostics import error
from attnc.options import Provider, StrPath, token_count
from attnc.runtime import binding, native_log, profiling
from attnc.runtime.driver import Driver
from attnc.runtime.libraries import onnxruntime
from attnc.runtime.profiling import Profile
from attnc.runtime.session import chosen_provider
from attnc.runtime.trace import read_steps

_DEFAULT_LENGTH = 128


def profile(
    folder: StrPath,
    *,
    length: int | str | None = None,
    tokens: int = 8,
    provider: str | None = None,
    threads: int | None = None,
) -> Profile:
    """Run a prompt of `length` tokens and `tokens` decode steps, and read ORT's profile and log.

    The prompt is 128 tokens by default, or as many as fit. One step of each kind runs first, to
    warm up. While it runs, the process's output is diverted to collect the log.
    """
    require_positive(tokens=tokens, threads=threads)
    contract = manifest.read(Path(folder))["contract"]
    prompt = plain_prompt(contract, length, tokens)
    device = chosen_provider(provider, contract["provider"])
    return profiled(Path(folder), prompt, tokens, device, threads, room=None)


def profiled(
    folder: Path,
    prompt: list[int],
    tokens: int,
    device: Provider,
    threads: int | None,
    room: int | None,
) -> Profile:
    contract = manifest.read(folder)["contract"]
    options = binding.session_options(threads, contract["session_options"])
    options.log_severity_level = native_log.WARNING
    options.enable_profiling = True
    logs_kernels = BACKENDS[device].separate_device
    severity = native_log.VERBOSE if logs_kernels else native_log.WARNING

    with tempfile.TemporaryDirectory() as scratch:
        options.profile_file_prefix = str(Path(scratch, "profile"))
        with native_log.captured(severity) as warm_up:
            driver = Driver(folder, provider=device, max_length=room, session_options=options)
            driver.step([prompt])
            driver.step([prompt[:1]])
            driver.reset()
        logs = []
        for row in (prompt, *[prompt[:1]] * tokens):
            with native_log.captured(severity) as log:
                driver.step([row])
            logs.append(log)
        with native_log.captured(severity):
            steps = read_steps(Path(driver.session.end_profiling()))[2:]
    if len(steps) != len(logs):
        raise error("ONNX Runtime's profile is cut short", hint="ask for fewer `--tokens`")

    caches = (state["name"] for state in contract["states"] if state["update"] != "replace")
    shapes = {tuple(driver.caches[name].shape()) for name in caches}
    logged = warm_up.text + logs[-1].text
    copied, cache = profiling.cache_use(steps[-1], logged, shapes, contract["fixed_buffers"])
    groups = contract["kernels"] if logs_kernels and device == contract["provider"] else []
    return Profile(
        ort=onnxruntime().__version__,
        provider=device,
        length=len(prompt),
        tokens=tokens,
        operators=(
            *profiling.operator_times("prefill", steps[:1]),
            *profiling.operator_times("decode", steps[1:]),
        ),
        cache_copied=copied,
        cache=cache,
        kernels=(
            *profiling.kernel_uses(groups, "prefill", steps[:1], logs[:1]),
            *profiling.kernel_uses(groups, "decode", steps[1:], logs[1:]),
        ),
        transfers=profiling.transfers(steps[-1]),
    )


def plain_prompt(contract: manifest.Contract, length: int | str | None, tokens: int) -> list[int]:
    """Plain text: one id, which is part of no block and stands for no image or audio."""
    room = contract["capacity"] - tokens
    usual = max(min(_DEFAULT_LENGTH, room), contract["prefix"], 1)
    count = usual if length is None else token_count("length", length)
    if count > room:
        raise error(
            f"{count} tokens and {tokens} steps are beyond the capacity of {contract['capacity']}",
            hint="lower `--length` or `--tokens`",
        )
    special: set[int | None] = {token for block in contract["block_tokens"] for token in block}
    if media := contract["media"]:
        special |= {media["image_token"], media["audio_token"]}
    return [next((i for i in range(contract["vocab"]) if i not in special), 0)] * count
