"""Prompts, images and audio through genai's own tokenizer and processor, and greedy replies."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from attnc.diagnostics import error
from attnc.runtime.genai_session import GenaiSession
from attnc.runtime.libraries import genai, reporting
from attnc.runtime.media import PATCH_POSITIONS, PIXELS, SAMPLES, marker_tokens
from attnc.runtime.session import MediaInputs
from attnc.textfiles import read_json, read_text

_PNG_START = b"\x89PNG\r\n\x1a\n"
_JPEG_START, _JPEG_SCAN, _JPEG_END = b"\xff\xd8", b"\xff\xda", b"\xff\xd9"
_KEY_ALIGNMENT = 64  # CUDA's fused kernels want an aligned buffer length


def tokenizer_of(session: GenaiSession) -> Any:
    if not (session.folder / "tokenizer.json").is_file():
        raise error(
            f"{session.folder} has no tokenizer.json",
            hint="add it to the checkpoint and compile again, or feed ids to `attnc.Driver`",
        )
    with reporting(f"onnxruntime-genai cannot load the tokenizer in {session.folder}"):
        return genai().Tokenizer(session.model)


def encoded(
    session: GenaiSession, prompt: str, images: Sequence[Path] = (), audio: Path | None = None
) -> tuple[list[int], MediaInputs]:
    """One user turn in the chat template, or plain text to complete if there is no template."""
    tokenizer = tokenizer_of(session)
    prompt = _with_placeholders(session, prompt, len(images), audio is not None)
    template = _chat_template(session.folder)
    with reporting("onnxruntime-genai cannot encode the prompt"):
        if template:
            turn = json.dumps([{"role": "user", "content": prompt}])
            prompt = tokenizer.apply_chat_template(
                messages=turn, template_str=template, add_generation_prompt=True
            )
        opening = [] if template else _opening(tokenizer)
        tokenizer.update_options(add_special_tokens="false")
        if images or audio:
            ids, media = _processed(session, prompt, images, audio)
        else:
            ids, media = tokenizer.encode(prompt).tolist(), {}
    if not opening and not ids:
        raise error("the prompt is empty", hint="this model has no token to start from")
    return (ids if ids[: len(opening)] == opening else opening + ids), media


def reply(
    session: GenaiSession, ids: Sequence[int], media: MediaInputs, max_tokens: int
) -> Iterator[str]:
    """Runs the prompt at once, and each further step as the text is asked for."""
    if len(ids) > session.max_length:
        raise error(
            f"the prompt has {len(ids)} tokens, and the model's capacity is {session.max_length}",
            hint="shorten it, or compile with a larger `--capacity` if the model's positions allow",
        )
    needed = len(ids) + max_tokens
    session.shorten(needed + -needed % _KEY_ALIGNMENT)
    stream = tokenizer_of(session).create_stream()
    # A reply has no features to put in a placeholder's row, and cannot send a whole block.
    placeholders = list(marker_tokens(session.contract)) if session.contract else []

    def pieces(logits: Any) -> Iterator[str]:
        for count in range(1, max_tokens + 1):
            if np.isnan(logits).any():
                raise error("the model's logits hold NaN", hint="check it with `attnc verify`")
            logits[0, placeholders] = -np.inf
            token = int(logits[0].argmax())
            if token in session.stop:
                return
            with reporting(f"onnxruntime-genai cannot decode token {token}"):
                piece = stream.decode(token)
            if piece:
                yield piece
            if count == max_tokens or session.lengths[0] == session.max_length:
                return
            logits = session.step([[token]])

    return pieces(session.step([ids], media))


def _chat_template(folder: Path) -> str | None:
    if (folder / "chat_template.jinja").is_file():
        return read_text(folder / "chat_template.jinja")
    for name in ("chat_template.json", "tokenizer_config.json"):
        found = read_json(folder / name).get("chat_template") if (folder / name).is_file() else None
        if isinstance(found, list):
            named = (entry for entry in found if isinstance(entry, dict))
            found = next((e.get("template") for e in named if e.get("name") == "default"), None)
        if isinstance(found, str):
            return found
    return None


def _opening(tokenizer: Any) -> list[int]:
    """The special tokens that the tokenizer puts before plain text, such as a BOS."""
    tokenizer.update_options(add_special_tokens="false")
    first = int(tokenizer.encode("a")[0])
    tokenizer.update_options(add_special_tokens="true")
    marked: list[int] = tokenizer.encode("a").tolist()
    return marked[: marked.index(first)] if first in marked else []


def _with_placeholders(session: GenaiSession, prompt: str, images: int, audio: bool) -> str:
    """Media that the prompt does not place itself goes first. genai would put it before the BOS."""
    media = session.contract["media"] if session.contract else None
    for kind, count in (("audio", int(audio)), ("image", images)):
        token = media and (media["audio_token"] if kind == "audio" else media["image_token"])
        if not isinstance(token, int):
            if not count:
                continue
            raise error(
                f"the model in {session.folder} takes no {kind}",
                hint="only a spec with `media` compiles the graphs for images and audio",
            )
        marker = _spelling(session.folder / "tokenizer.json", token)
        placed = prompt.count(marker)
        if placed not in (0, count):
            raise error(
                f"the prompt's `{marker}` marks ({placed}) do not match the {kind} files ({count})",
                hint=f"write it once for each `--{kind}`, or leave it out",
            )
        prompt = marker * (count - placed) + prompt
    return prompt


def _spelling(path: Path, token: int) -> str:
    """Read from the file, because genai does not decode special tokens."""
    with reporting(f"{path} is not a valid tokenizer"):
        for added in json.loads(path.read_bytes()).get("added_tokens", []):
            if added["id"] == token:
                return str(added["content"])
    raise error(
        f"{path} has no special token {token}, which the model takes as a placeholder",
        hint="check the spec's `media` against the checkpoint's tokenizer",
    )


def _check_image(path: Path) -> None:
    """genai ends the process on any other format, and never returns from a truncated JPEG."""
    data = path.read_bytes()
    if data.startswith(_JPEG_START):
        at = len(_JPEG_START)  # walk to the first scan: a thumbnail before it has an end of its own
        while at < len(data) and not data.startswith(_JPEG_SCAN, at):
            segment = data[at] == 0xFF and data[at + 1 : at + 2] != b"\xff"
            at += 2 + int.from_bytes(data[at + 2 : at + 4]) if segment else 1
        if data.find(_JPEG_END, at) < 0:
            raise error(f"`{path}` is a JPEG that is cut short", hint="copy or save it again")
    elif not data.startswith(_PNG_START):
        raise error(f"`{path}` is neither a PNG nor a JPEG", hint="convert it to one of them")


def _processed(
    session: GenaiSession, prompt: str, images: Sequence[Path], audio: Path | None
) -> tuple[list[int], MediaInputs]:
    files = [*images, *([audio] if audio else [])]
    for file in files:
        if not file.is_file():
            raise error(f"`{file}` is not a file")
    for image in images:
        _check_image(image)
    names = ", ".join(f"`{file}`" for file in files)
    hint = "images are PNG or JPEG, and audio is sampled at 16 kHz or more"
    with reporting(f"onnxruntime-genai cannot read {names}", hint):
        tensors = session.model.create_multimodal_processor()(
            prompt,
            images=genai().Images.open(*map(str, images)) if images else None,
            audios=genai().Audios.open(str(audio)) if audio else None,
        )
    wanted = {PIXELS, PATCH_POSITIONS, SAMPLES} & set(tensors.keys())
    media = {name: tensors[name].as_numpy().copy() for name in wanted}
    return tensors["input_ids"].as_numpy()[0].tolist(), media
