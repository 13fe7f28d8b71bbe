"""`attnc profile`: what ONNX Runtime really did with a model folder."""

from __future__ import annotations

import tempfile
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from attnc import manifest
from attnc.backends.registry import BACKENDS
from attnc.commands.arguments import is_folder, is_foreign, require_positive
from attnc.diagnostics import error
from attnc.options import Provider, StrPath, token_count
from attnc.runtime import binding
from attnc.runtime.driver import Driver
from attnc.runtime.genai_session import GenaiSession
from attnc.runtime.libraries import onnxruntime
from attnc.runtime.profiling import native_log
from attnc.runtime.profiling import profile as profiling
from attnc.runtime.profiling.profile import Profile
from attnc.runtime.profiling.trace import Ran, read_steps
from attnc.runtime.session import Session, chosen_provider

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
    warm up. While it runs, the process's output is diverted to collect the log. Another exporter's
    folder runs in onnxruntime-genai.
    """
    require_positive(tokens=tokens, threads=threads)
    if not is_folder(folder):
        raise error(f"`{folder}` is not a model folder", hint="compile a spec first")
    if is_foreign(Path(folder)):
        return _in_genai(Path(folder), length, tokens, provider, threads)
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

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        options.profile_file_prefix = str(Path(scratch, "profile"))
        with native_log.captured(severity) as warm_up:
            driver = Driver(folder, provider=device, max_length=room, session_options=options)
            _warm_up(driver, prompt)
        logs = _logged_steps(driver, prompt, tokens, severity)
        with native_log.captured(severity):
            steps = read_steps(Path(driver.session.end_profiling()))[2:]
    caches = (state["name"] for state in contract["states"] if state["update"] != "replace")
    shapes = {tuple(driver.caches[name].shape()) for name in caches}
    return _summary(contract, device, len(prompt), steps, [warm_up, *logs], shapes)


def _in_genai(
    folder: Path, length: int | str | None, tokens: int, provider: str | None, threads: int | None
) -> Profile:
    from attnc.runtime.foreign import read_foreign  # ONNX is slow to import

    foreign = read_foreign(folder)
    contract, taken = foreign.contract, {foreign.tokens["pad"], *foreign.tokens["stop"]}
    prompt = plain_prompt(contract, length, tokens, taken)
    device = chosen_provider(provider, contract["provider"])
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        prefix = str(Path(scratch, "profile"))
        options = {"enable_profiling": prefix, "log_severity_level": native_log.WARNING}
        with native_log.captured(native_log.WARNING) as warm_up:
            session = GenaiSession(
                folder, provider=provider, threads=threads, session_options=options
            )
            # A window-sized cache needs room for its whole window.
            session.shorten(max([len(prompt) + tokens, *contract["windows"]]))
            _warm_up(session, prompt)
        logs = _logged_steps(session, prompt, tokens, native_log.WARNING)
        room = session.max_length
        del session  # ONNX Runtime writes the profile when its session ends
        files = sorted(Path(scratch).iterdir(), key=lambda file: file.stat().st_size)
        steps = read_steps(files[-1])[2:] if files else []  # the decoder's is the largest
    caches = (state["shape"] for state in contract["states"] if state["update"] != "replace")
    shapes = {(1, heads, room, width) for heads, _, width in caches}
    found = _summary(contract, device, len(prompt), steps, [warm_up, *logs], shapes)
    if contract["fixed_buffers"]:
        return found
    why = "copied on every step: `past_present_share_buffer` is off in genai_config.json"
    return replace(found, cache_copied=True, cache=why)


def _warm_up(session: Session, prompt: list[int]) -> None:
    session.step([prompt])
    session.step([prompt[:1]])
    session.reset()


def _logged_steps(
    session: Session, prompt: list[int], tokens: int, severity: int
) -> list[native_log.Log]:
    logs = []
    for row in (prompt, *[prompt[:1]] * tokens):
        with native_log.captured(severity) as log:
            session.step([row])
        logs.append(log)
    return logs


def _summary(
    contract: manifest.Contract,
    device: Provider,
    length: int,
    steps: list[list[Ran]],
    every_log: list[native_log.Log],
    shapes: Collection[tuple[int, ...]],
) -> Profile:
    warm_up, *logs = every_log
    if len(steps) != len(logs):
        raise error("ONNX Runtime's profile is cut short", hint="ask for fewer `--tokens`")
    logged = warm_up.text + logs[-1].text
    copied, cache = profiling.cache_use(steps[-1], logged, shapes, contract["fixed_buffers"])
    logs_kernels = BACKENDS[device].separate_device
    groups = contract["kernels"] if logs_kernels and device == contract["provider"] else []
    return Profile(
        ort=onnxruntime().__version__,
        provider=device,
        length=length,
        tokens=len(steps) - 1,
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


def plain_prompt(
    contract: manifest.Contract, length: int | str | None, tokens: int, taken: Collection[int] = ()
) -> list[int]:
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
    special.update(taken)
    if media := contract["media"]:
        special |= {media["image_token"], media["audio_token"]}
    return [next((i for i in range(contract["vocab"]) if i not in special), 0)] * count
