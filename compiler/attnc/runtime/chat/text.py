"""A prompt as token ids, with its images and audio through genai's own processor."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from attnc.diagnostics import error
from attnc.prompts.encoder import Encoder
from attnc.prompts.templates import Messages
from attnc.runtime.chat.pictures import upright_png
from attnc.runtime.genai_session import GenaiSession
from attnc.runtime.images import GRIDS, PATCH_POSITIONS, PIXELS, described
from attnc.runtime.libraries import genai, reporting
from attnc.runtime.media import SAMPLES
from attnc.runtime.session import MediaInputs


def tokenizer_of(session: GenaiSession) -> Any:
    with reporting(f"onnxruntime-genai cannot load the tokenizer in {session.folder}"):
        return genai().Tokenizer(session.model)


def encoded(
    session: GenaiSession,
    encoder: Encoder,
    messages: Messages,
    images: Sequence[Path] = (),
    audio: Path | None = None,
) -> tuple[list[int], MediaInputs]:
    """The conversation in the chat template, or its last message if there is no template."""
    prompt = encoder.prompt(messages)
    ids, media = encoder.ids(prompt), cast(MediaInputs, {})
    if images or audio:
        # Only genai's processor knows how many tokens a file takes, and it encodes the text too.
        ids, media = _processed(session, prompt, images, audio)
    if not (ids := encoder.opened(ids)):
        raise error("the prompt is empty", hint="this model has no token to start from")
    return ids, media


def with_placeholders(
    session: GenaiSession, encoder: Encoder, prompt: str, images: int, audio: bool
) -> str:
    """Media that the prompt does not place itself goes first. genai would put it before the BOS."""
    media = session.contract["media"] if session.contract else None
    for kind, count in (("audio", int(audio)), ("image", images)):
        token = media and (media["audio_token"] if kind == "audio" else media["image_token"])
        if not isinstance(token, int):
            if not count:
                continue
            raise error(
                f"the model in {session.folder} takes no {kind}",
                hint="that needs a spec with `media`, compiled without `--text-only`",
            )
        tokens = described(media)["marker"] if media and kind == "image" else [token]
        marker = "".join(_spelt(session, encoder, each) for each in tokens)
        placed = prompt.count(marker)
        if placed not in (0, count):
            raise error(
                f"the prompt's `{marker}` marks ({placed}) do not match the {kind} files ({count})",
                hint=f"write it once for each `--{kind}`, or leave it out",
            )
        prompt = marker * (count - placed) + prompt
    return prompt


def _spelt(session: GenaiSession, encoder: Encoder, token: int) -> str:
    if (text := encoder.spelling(token)) is None:
        raise error(
            f"{session.folder / 'tokenizer.json'} has no special token {token}, which the "
            "model takes as a placeholder",
            hint="check the spec's `media` against the checkpoint's tokenizer",
        )
    return text


def _processed(
    session: GenaiSession, prompt: str, images: Sequence[Path], audio: Path | None
) -> tuple[list[int], MediaInputs]:
    files = [*images, *([audio] if audio else [])]
    for file in files:
        if not file.is_file():
            raise error(f"`{file}` is not a file")
    pictures = [upright_png(image) for image in images]
    names = ", ".join(f"`{file}`" for file in files)
    hint = "audio must be sampled at 16 kHz or more" if audio else None
    with reporting(f"onnxruntime-genai cannot read {names}", hint):
        tensors = session.model.create_multimodal_processor()(
            prompt,
            images=genai().Images.open_bytes(*pictures) if images else None,
            audios=genai().Audios.open(str(audio)) if audio else None,
        )
    wanted = {PIXELS, PATCH_POSITIONS, GRIDS, SAMPLES} & set(tensors.keys())
    media = {name: tensors[name].as_numpy().copy() for name in wanted}
    return tensors["input_ids"].as_numpy()[0].tolist(), media
