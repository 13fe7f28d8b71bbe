"""Image files as genai's processor should see them."""

from __future__ import annotations

import io
from pathlib import Path

from attnc.diagnostics import error


def upright_png(path: Path) -> bytes:
    """The image as a viewer shows it: turned as its EXIF data says, and on white.

    genai does neither. It also ends the process on other formats, and hangs on a truncated JPEG.
    """
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored)
            if image.mode == "I;16":  # converting would clip it
                image = image.point(lambda grey: grey / 257)
            image = image.convert("RGBA")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as problem:
        hint = "copy it again, or save it as a PNG or a JPEG"
        raise error(f"`{path}` cannot be read as an image: {problem}", hint=hint) from None
    flat = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    flat.save(data := io.BytesIO(), "PNG", compress_level=0)
    return data.getvalue()
