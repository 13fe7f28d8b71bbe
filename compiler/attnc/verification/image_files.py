"""Whether genai's processor makes of an image file what the checkpoint's own processor does."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from attnc.diagnostics import AttncError
from attnc.manifest import MediaEntry
from attnc.prompts.encoder import Encoder
from attnc.runtime import images
from attnc.runtime.chat.text import with_placeholders
from attnc.runtime.genai_session import GenaiSession
from attnc.runtime.libraries import genai, reporting
from attnc.runtime.session import MediaInputs
from attnc.verification.results import Outcome, refusal_note

# Takes a Pillow image, and gives the arrays under the names that the graphs have for them.
Processor = Callable[[Any], MediaInputs]

SCENARIO = "image files"
# Of the mean difference between pixels that span 1 or 2. Resizing in 8 bits, and another JPEG
# decoder, stay below a half of this. Another filter, mean or order of channels is above it.
_TOLERANCE = 0.008
_EXIF_ORIENTATION, _QUARTER_TURN = 0x0112, 6
# No side lies halfway between two sizes.
_FILES = {
    "a PNG": ("RGB", "png", (501, 375)),
    "a tall JPEG": ("RGB", "jpg", (301, 421)),
    "a grey PNG": ("L", "png", (333, 333)),
    "a grey JPEG": ("L", "jpg", (411, 291)),
    "a transparent PNG": ("RGBA", "png", (351, 261)),
    "a JPEG that EXIF turns": ("RGB", "jpg", (421, 301)),
}
_GENAI_ONLY = {
    "a transparent PNG": "onnxruntime-genai drops an image's transparency, where transformers' "
    "processor puts it on white.",
    "a JPEG that EXIF turns": "onnxruntime-genai ignores the rotation in a photo's EXIF data.",
}
_ROUNDING = (
    "onnxruntime-genai rounds a side that lies halfway between two sizes up, where transformers "
    "rounds to the even one, so such an image gets another row or column of tokens."
)


def compare_image_files(
    session: GenaiSession, processor: Processor | None, notes: list[str]
) -> Iterator[Outcome]:
    """One row, whose error is the largest mean difference of a file's pixels.

    It is infinite if a file gets other tokens or positions. What no folder can mend is a note.
    """
    entry = session.contract["media"] if session.contract else None
    if not (processor and entry):
        return
    try:
        with tempfile.TemporaryDirectory(prefix="attnc-images-") as scratch:
            found = dict(_differences(session, entry, processor, Path(scratch), notes))
    except AttncError as refusal:
        notes.append(refusal_note(SCENARIO, refusal))
        yield Outcome(SCENARIO, "genai", 0, math.inf, 0.0, 0.0)
        return
    worst = max(found, key=lambda name: found[name])
    if found[worst] > _TOLERANCE:
        what = "other pixels" if math.isfinite(found[worst]) else "other tokens or positions"
        notes.append(
            f"In `{SCENARIO}`, {worst} gets {what} than from transformers; compare the spec's "
            "`media` with the checkpoint's processor config."
        )
    agreement = float(np.mean([gap <= _TOLERANCE for gap in found.values()]))
    yield Outcome(SCENARIO, "genai", len(found), found[worst], _TOLERANCE, agreement)


def _differences(
    session: GenaiSession, entry: MediaEntry, processor: Processor, folder: Path, notes: list[str]
) -> Iterator[tuple[str, float]]:
    from PIL import Image, ImageOps

    stock = _stock(session, entry)
    for name, (mode, suffix, size) in _FILES.items():
        path = _drawn(folder / f"image.{suffix}", mode, size, turned="EXIF" in name)
        got, tokens = stock(path)
        with Image.open(path) as stored:
            gap = _gap(got, tokens, processor(ImageOps.exif_transpose(stored)), entry)
            if gap > _TOLERANCE and name in _GENAI_ONLY:
                as_stored = Image.fromarray(np.asarray(stored.convert("RGB")))
                if (gap := _gap(got, tokens, processor(as_stored), entry)) <= _TOLERANCE:
                    notes.append(f"{_GENAI_ONLY[name]} `attnc run` mends that before it.")
        yield name, gap
    described = images.described(entry)
    if described["inputs"] == "grid" and described["patch"]:
        token = described["patch"] * described["merge"]
        side = 2 * token * -(-200 // token) + token // 2
        path = _drawn(folder / "halfway.png", "RGB", (side, side), turned=False)
        with Image.open(path) as stored:
            if math.isinf(_gap(*stock(path), processor(stored), entry)):
                notes.append(_ROUNDING)


def _stock(session: GenaiSession, entry: MediaEntry) -> Callable[[Path], tuple[MediaInputs, int]]:
    """From a file to its arrays, and the number of its placeholders in the prompt."""
    prompt = with_placeholders(session, Encoder(session.folder), "a", 1, False)
    failure = "onnxruntime-genai cannot process an image"
    with reporting(failure):
        process = session.model.create_multimodal_processor()

    def run(path: Path) -> tuple[MediaInputs, int]:
        with reporting(failure):
            found = process(prompt, images=genai().Images.open(str(path)))
            names = images.NAMES[images.described(entry)["inputs"]]
            tokens = int((found["input_ids"].as_numpy() == entry["image_token"]).sum())
            return {name: found[name].as_numpy().copy() for name in names}, tokens

    return run


def _gap(got: MediaInputs, tokens: int, want: MediaInputs, entry: MediaEntry) -> float:
    got, want = _unpadded(got), _unpadded(want)
    pixels = got[images.PIXELS], want[images.PIXELS]
    same = all(np.array_equal(got[n], want.get(n, ())) for n in got if n != images.PIXELS)
    if not same or pixels[0].shape != pixels[1].shape:
        return math.inf
    if tokens != sum(image.tokens for image in images.split(got, entry)):
        return math.inf
    return float(np.abs(pixels[0] - pixels[1]).mean())


def _unpadded(media: MediaInputs) -> MediaInputs:
    if images.PATCH_POSITIONS not in media:
        return media
    real = media[images.PATCH_POSITIONS][0, :, 0] >= 0
    return {name: media[name][:, real] for name in images.NAMES["list"]}


def _drawn(path: Path, mode: str, size: tuple[int, int], *, turned: bool) -> Path:
    """Smooth colours, with a grain that tells one filter from another."""
    from PIL import Image

    random = np.random.default_rng(size)
    coarse = Image.fromarray(random.integers(0, 256, (5, 6, 4), np.uint8))
    bands = [np.asarray(band.resize(size, Image.Resampling.BICUBIC)) for band in coarse.split()]
    grain = random.integers(-24, 25, (size[1], size[0], 1))
    image = Image.fromarray((np.stack(bands, axis=-1) + grain).clip(0, 255).astype(np.uint8))
    exif = Image.Exif()
    if turned:
        exif[_EXIF_ORIENTATION] = _QUARTER_TURN
    image.convert(mode).save(path, exif=exif, quality=95)
    return path
