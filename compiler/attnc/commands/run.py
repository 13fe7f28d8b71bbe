"""`attnc run`: a reply to one prompt, through stock onnxruntime-genai."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Unpack

from attnc.commands.arguments import (
    Progress,
    is_folder,
    note,
    quiet,
    refuse_overrides,
    require_positive,
)
from attnc.options import Options, StrPath, check_names
from attnc.runtime import text
from attnc.runtime.genai_session import GenaiSession
from attnc.runtime.libraries import genai


def run(
    model: StrPath,
    prompt: str,
    *,
    max_tokens: int = 512,
    images: Sequence[StrPath] = (),
    audio: StrPath | None = None,
    progress: Progress = quiet,
    **options: Unpack[Options],
) -> Iterator[str]:
    """The greedy reply to `prompt`, piece by piece.

    `model` is a model folder, or a spec, which is compiled into `out/<spec name>` unless that is up
    to date. The prompt is one user turn in the model's chat template, or text to complete if it
    has none. `progress` receives warnings and notes. Raises `AttncError`.
    """
    check_names(options)
    require_positive(max_tokens=max_tokens)
    genai()  # say that it is missing before a download, not after
    if is_folder(model):
        refuse_overrides(model, options, allowed=["provider"])
        folder = Path(model)
    else:
        folder = _compiled(model, options, progress)
    session = GenaiSession(folder, provider=options.get("provider"))
    clip = None if audio is None else Path(audio)
    ids, media = text.encoded(session, prompt, [Path(image) for image in images], clip)
    return text.reply(session, ids, media, max_tokens)


def _compiled(spec: StrPath, options: Options, progress: Progress) -> Path:
    from attnc.commands.compile import compile

    compiled = compile(spec, **options)
    for warning in compiled.warnings:
        progress(warning)
    if compiled.written:
        progress(note(f"compiled {spec} into {compiled.folder}"))
    return compiled.folder
