"""`attnc calibrate`: the scales of an int8 cache, from text."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Unpack

import numpy as np

from attnc.backends.registry import BACKENDS, HOST
from attnc.checkpoints.adapters import adapted
from attnc.checkpoints.locate import locate
from attnc.checkpoints.overlay import small_files
from attnc.checkpoints.scales import checkpoint_digest, require_replaceable, write_scales
from attnc.commands.adapters import adapters_in
from attnc.commands.arguments import Progress, note, quiet, require_positive
from attnc.commands.compile import compile_plan
from attnc.commands.specs import load_spec
from attnc.diagnostics import error
from attnc.emission.contract import contract_of
from attnc.ir.model import Spec
from attnc.lowering.pipeline import make_plan
from attnc.lowering.plan import Plan
from attnc.options import Options, StrPath, check_names
from attnc.prompts.encoder import Encoder
from attnc.runtime.calibration import built_in_passages, cache_ranges
from attnc.runtime.libraries import onnxruntime
from attnc.runtime.media import marker_tokens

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
    """Write the scales that `cache_dtype = int8` needs, and give the file's path.

    That is `<spec name>.scales.json` beside the spec, unless `scales` names another. `text` lists
    strings or lists of token ids, of which the first `tokens` are used. The default is built-in
    text. The spec is compiled for the CPU with a float cache, into a temporary folder or into
    `model`, whose data file a later `compile` can keep. Raises `AttncError`.
    """
    check_names(options)
    require_positive(tokens=tokens)
    onnxruntime()
    plan = _with_float_cache(adapted(load_spec(spec, options)), options)
    texts = [text] if isinstance(text, str) else text
    return _calibrate(plan, texts, tokens, None if model is None else Path(model), progress)


def calibrate_on_random_ids(spec: Spec, options: Options, progress: Progress) -> None:
    """For a shrunk model, whose weights are random too."""
    plan = _with_float_cache(spec, options)
    reserved = marker_tokens(contract_of(plan))
    ids = np.setdiff1d(np.arange(plan.model.vocab), [*reserved])
    text = np.random.default_rng(0).choice(ids, _LONGEST_SEQUENCE).tolist()
    _calibrate(plan, [text], len(text), None, progress)


def _with_float_cache(spec: Spec, options: Options) -> Plan:
    """Scales depend on the checkpoint and not on the target, so the host makes them for any."""
    target = replace(spec.target, int8_cache=False)
    if BACKENDS[target.provider].separate_device:
        target = replace(target, provider=HOST.provider, dtype="f32")
    return make_plan(replace(spec, target=target), options)


def _calibrate(
    plan: Plan, texts: Sequence[Text], tokens: int, folder: Path | None, progress: Progress
) -> Path:
    if not plan.groups:
        raise error("the model has no layer that attends, so it has no cache to calibrate")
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
    with tempfile.TemporaryDirectory(prefix="attnc-", ignore_cleanup_errors=True) as scratch:
        progress(note(f"compiling {plan.spec.path.name} with a float cache"))
        built = compile_plan(plan, folder or Path(scratch, "model"), no_weights=False).folder
        ranges = cache_ranges(built, plan.model, sequences, lambda text: progress(note(text)))
    scales = {name: found * _HEADROOM / _LARGEST_CODE for name, found in ranges.items()}
    write_scales(plan.scales_file, scales, digest, sum(map(len, sequences)))
    return plan.scales_file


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
