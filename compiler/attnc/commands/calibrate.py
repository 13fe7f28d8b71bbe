"""`attnc calibrate`: what text tells about a model's activations, for its weights and cache."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Unpack

import numpy as np

from attnc import manifest
from attnc.backends.registry import BACKENDS, HOST
from attnc.checkpoints.fitting import require_faithful_cache
from attnc.checkpoints.locate import locate
from attnc.checkpoints.overlay import small_files
from attnc.checkpoints.scales import (
    Calibration,
    checkpoint_digest,
    linear_inputs,
    require_replaceable,
    write_calibration,
)
from attnc.commands.adapters import adapters_in, with_checkpoints
from attnc.commands.arguments import Progress, note, quiet, require_positive
from attnc.commands.compile import compile_plan
from attnc.commands.specs import load_spec
from attnc.diagnostics import AttncError, error
from attnc.emission.contract import contract_of
from attnc.emission.decoder import decoder_graph
from attnc.emission.onnx_model import to_bytes
from attnc.emission.ops.weights import squares_output
from attnc.ir.model import Spec
from attnc.ir.program import Linear
from attnc.lowering.long_prompts import LONG_PROMPTS
from attnc.lowering.pipeline import make_plan
from attnc.lowering.plan import Plan
from attnc.options import Options, StrPath, check_names
from attnc.prompts.encoder import Encoder
from attnc.runtime.calibration import built_in_passages, decoded, mean_divergence, observe
from attnc.runtime.libraries import onnxruntime
from attnc.runtime.media import marker_tokens
from attnc.runtime.tapped import TappedDriver
from attnc.scratch import scratch_folder

Text = str | Sequence[int]

MOST_TOKENS = 8192
_LONGEST_SEQUENCE = 1024
# Other text goes beyond the range that was seen, and clipping costs more than rounding does.
_HEADROOM = 1.25
_LARGEST_CODE = 127


def calibrate(
    spec: StrPath,
    *,
    text: Sequence[Text] = (),
    tokens: int = MOST_TOKENS,
    model: StrPath | None = None,
    progress: Progress = quiet,
    **options: Unpack[Options],
) -> Path:
    """Write the scales that improve 4-bit weights and that an int8 cache needs. Gives their path.

    That is `<spec name>.scales.json` beside the spec, unless `scales` names another. `text` lists
    strings or lists of token ids, of which the first `tokens` are used. The default is built-in
    text. The spec is compiled for the CPU with a float cache, into a temporary folder. If `model`
    holds no model yet, it gets that build, whose data file a later `compile` can keep.
    Raises `AttncError`, also if the target has an int8 cache and that proves too inexact.
    """
    check_names(options)
    require_positive(tokens=tokens)
    onnxruntime()
    loaded = with_checkpoints(load_spec(spec, options), options)
    texts = [text] if isinstance(text, str) else text
    kept = None if model is None else Path(model)
    return _calibrate(loaded, options, texts, tokens, kept, progress)


def calibrate_on_random_ids(spec: Spec, options: Options, progress: Progress) -> None:
    """For a shrunk model, whose weights are random too."""
    plan = _on_the_host(spec, options)
    reserved = marker_tokens(contract_of(plan))
    ids = np.setdiff1d(np.arange(plan.model.vocab), [*reserved])
    text = np.random.default_rng(0).choice(ids, _LONGEST_SEQUENCE).tolist()
    _calibrate(spec, options, [text], len(text), None, progress)


def _on_the_host(spec: Spec, options: Options, *, int8_cache: bool = False) -> Plan:
    """Scales depend on the checkpoint and not on the target, so the host makes them for any."""
    target = replace(spec.target, int8_cache=int8_cache)
    if BACKENDS[target.provider].separate_device:
        target = replace(target, provider=HOST.provider, dtype="f32")
    return make_plan(replace(spec, target=target), options)


def _calibrate(
    spec: Spec,
    options: Options,
    texts: Sequence[Text],
    tokens: int,
    kept: Path | None,
    progress: Progress,
) -> Path:
    plan = _on_the_host(spec, options)
    if not plan.model.checkpoint:
        hint = "set `weights` in the model block, or pass `--weights DIR|ID`"
        raise error("the model names no checkpoint", plan.model.span, hint)
    require_replaceable(plan.scales_file)
    checkpoint = locate(plan.model.checkpoint)
    digest = checkpoint_digest(checkpoint, plan.model)
    longest = min(_LONGEST_SEQUENCE, plan.capacity)
    with small_files(checkpoint, adapters_in(plan.model).merged) as small:
        sequences = [*_first(tokens, _sequences(small, texts or built_in_passages(), longest))]
    if not sequences:
        raise error("the text to calibrate on is empty")
    if kept and (kept / manifest.FILE).exists():
        progress(note(f"{kept} already holds a model, which stays as it is"))
        kept = None
    with scratch_folder() as scratch:
        # An earlier calibration must not change this one.
        own, folder = options | Options(scales=scratch / "scales.json"), scratch / "model"
        own["without"] = [*(options.get("without") or ()), LONG_PROMPTS]  # it would hide the taps
        found = _observed(spec, own, folder, sequences, digest, progress)
        found = _tried(spec, own, folder, sequences, found, progress)
    write_calibration(plan.scales_file, found)
    if spec.target.int8_cache:
        require_faithful_cache(plan, found)
    if kept:
        compile_plan(plan, kept, no_weights=False)
    return plan.scales_file


def _observed(
    spec: Spec,
    options: Options,
    folder: Path,
    sequences: Sequence[Sequence[int]],
    digest: str,
    progress: Progress,
) -> Calibration:
    """With all logits, so that every layer sees every token."""
    progress(note(f"compiling {spec.path.name} with a float cache"))
    plan = _on_the_host(spec, options | Options(logits="all"))
    plan = compile_plan(plan, folder, no_weights=False)._plan
    graph = decoder_graph(replace(plan, storage=replace(plan.storage, observed=True)))
    outputs, names = {output.name for output in graph.outputs}, linear_inputs(plan.model)
    linears = (t for t in plan.model.decoder.tensors if isinstance(t.op, Linear))
    taps = {names[t.inputs[0]]: tap for t in linears if (tap := squares_output(t)) in outputs}
    serialised = to_bytes(graph, plan.target, plan.storage.offsets)
    room = max(map(len, sequences))
    driver = TappedDriver(folder, serialised, [*taps.values()], max_length=room)
    contract, tokens = contract_of(plan), sum(map(len, sequences))
    ranges, sums = observe(
        driver, contract, plan.model, sequences, taps, lambda text: progress(note(text))
    )
    scales = {name: found * _HEADROOM / _LARGEST_CODE for name, found in ranges.items()}
    return Calibration(digest, tokens, scales, None, {n: s / tokens for n, s in sums.items()})


def _tried(
    spec: Spec,
    options: Options,
    folder: Path,
    sequences: Sequence[Sequence[int]],
    found: Calibration,
    progress: Progress,
) -> Calibration:
    """With what the int8 cache costs. Scales that cannot be tried are left out."""
    if not found.scales:
        return found
    try:
        plan = _on_the_host(spec, options, int8_cache=True)
    except AttncError as refusal:
        if spec.target.int8_cache:
            raise
        progress(note(f"making no scales for an int8 cache: {refusal.diagnostics[0].message}"))
        return replace(found, scales={})
    progress(note("trying an int8 cache"))
    exact = decoded(folder, sequences)
    write_calibration(plan.scales_file, replace(found, mean_squares={}))
    compile_plan(plan, folder, no_weights=False)
    divergence = float(f"{mean_divergence(exact, decoded(folder, sequences)):.2g}")
    progress(note(f"an int8 cache costs a mean KL of {divergence}"))
    return replace(found, cache_divergence=divergence)


def _sequences(checkpoint: Path, texts: Sequence[Text], longest: int) -> Iterator[list[int]]:
    """Strings in pieces, each of which starts as a prompt does. Every other one is a chat turn,
    since a template's own tokens have the most unusual keys."""
    strings = any(isinstance(text, str) for text in texts)
    encoder, chat = Encoder(checkpoint) if strings else None, True
    for text in texts:
        if not (encoder and isinstance(text, str)):
            ids = [*text]
            yield from (ids[at : at + longest] for at in range(0, len(ids), longest))
            continue
        ids = encoder.ids(text) if text.strip() else []
        for at in range(0, len(ids), longest):
            piece = encoder.text(ids[at : at + longest])
            prompt = encoder.prompt([{"role": "user", "content": piece}]) if chat else piece
            yield encoder.opened(encoder.ids(prompt))[:longest]
            chat = not chat


def _first(tokens: int, sequences: Iterator[list[int]]) -> Iterator[list[int]]:
    for ids in filter(None, sequences):
        yield ids[:tokens]
        if (tokens := tokens - len(ids)) <= 0:
            return
