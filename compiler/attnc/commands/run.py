"""`attnc run`: replies through stock onnxruntime-genai."""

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
from attnc.commands.typechecks import checked
from attnc.options import Options, StrPath, check_names
from attnc.runtime.chat.conversation import Conversation
from attnc.runtime.chat.sampling import SamplingRequest, check_sampling, settled
from attnc.runtime.genai_session import GenaiSession
from attnc.runtime.libraries import genai


class Chat:
    """A conversation with a model. Without a chat template, each prompt is text to complete.

    `model` is a model folder, or a spec, which is compiled into `out/<spec name>` unless that is up
    to date, or into `out/<spec name>-run` if that holds a build of another kind.
    Decoding is greedy unless `sample`, `temperature`, `top_k` or `top_p` is given, and
    then the folder's defaults fill in the rest. `speculate` switches on n-gram speculation.
    `progress` receives warnings and notes. Raises `AttncError`.
    """

    @checked
    def __init__(
        self,
        model: StrPath,
        *,
        system: str | None = None,
        sample: bool = False,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        repetition_penalty: float | None = None,
        seed: int | None = None,
        speculate: bool = False,
        progress: Progress = quiet,
        **options: Unpack[Options],
    ) -> None:
        check_names(options)
        asked = SamplingRequest(
            temperature=temperature, top_k=top_k, top_p=top_p, repetition_penalty=repetition_penalty
        )
        check_sampling(asked, seed)
        genai()  # say that it is missing before a download, not after
        if is_folder(model):
            refuse_overrides(model, options, allowed=["provider"])
            folder = Path(model)
        else:
            if speculate:
                options["needs"] = [*(options.get("needs") or ()), "speculation"]
            folder = _compiled(model, options, progress)
        session = GenaiSession(folder, provider=options.get("provider"))
        sampling = settled(asked, sample, session.config.get("search", {}))
        self._conversation = Conversation(session, system, sampling, seed, speculate)

    @property
    def messages(self) -> list[dict[str, str]]:
        """The turns so far, each with its `role` and `content`."""
        return self._conversation.messages

    def send(
        self,
        prompt: str,
        *,
        max_tokens: int = 512,
        images: Sequence[StrPath] = (),
        audio: StrPath | None = None,
    ) -> Iterator[str]:
        """Add a user's turn, and give the reply piece by piece. A refused turn is not kept."""
        require_positive(max_tokens=max_tokens)
        clip = None if audio is None else Path(audio)
        return self._conversation.send(prompt, [Path(image) for image in images], clip, max_tokens)


def run(
    model: StrPath,
    prompt: str,
    *,
    max_tokens: int = 512,
    images: Sequence[StrPath] = (),
    audio: StrPath | None = None,
    progress: Progress = quiet,
    system: str | None = None,
    sample: bool = False,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    repetition_penalty: float | None = None,
    seed: int | None = None,
    speculate: bool = False,
    **options: Unpack[Options],
) -> Iterator[str]:
    """The reply to `prompt`, piece by piece: the first turn of a `Chat`, which has the details."""
    require_positive(max_tokens=max_tokens)
    chat = Chat(
        model,
        system=system,
        sample=sample,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
        speculate=speculate,
        progress=progress,
        **options,
    )
    return chat.send(prompt, max_tokens=max_tokens, images=images, audio=audio)


def _compiled(spec: StrPath, options: Options, progress: Progress) -> Path:
    from attnc.commands.compile import compile_to_run

    compiled = compile_to_run(spec, options)
    for warning in compiled.warnings:
        progress(warning)
    if compiled.written:
        progress(note(f"compiled {spec} into {compiled.folder}"))
    return compiled.folder
