"""An image encoder's inputs as rows of patches, for each way in which they can arrive."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from attnc.emission.graph import Builder, Element, Value
from attnc.emission.sharing import counting
from attnc.emission.towers.grid import divided
from attnc.ir import patches
from attnc.ir.model import Encoder


@dataclass(frozen=True)
class Patches:
    """`pixels` is [patches, width], and `x` and `y` count columns and rows."""

    pixels: Value
    x: Value
    y: Value


Encode = Callable[[Patches], Value]


def encoded(b: Builder, encoder: Encoder, encode: Encode, element: Element) -> Value:
    """Declare the inputs, and give the features of all their images."""
    match layout := encoder.layout:
        case patches.PatchList():
            return encode(_listed(b, encoder))
        case patches.PatchGrid():
            return encode(_in_squares(b, encoder, layout.merge))
        case patches.WholeImages():
            return _each_image(b, encoder, layout, encode, element)


def _listed(b: Builder, encoder: Encoder) -> Patches:
    width, images = encoder.input_width, 1 if encoder.mixes_patches else "images"
    pixels = b.input("pixel_values", "f32", (images, "patches", width))
    places = b("Reshape", b.input("pixel_position_ids", "i64", (images, "patches", 2)), [-1, 2])
    real = b("Less", -1, b("Gather", places, 0, axis=1))
    places = b("Compress", places, real, axis=0)
    rows = b("Compress", b("Reshape", pixels, [-1, width]), real, axis=0)
    return Patches(rows, b("Gather", places, 0, axis=1), b("Gather", places, 1, axis=1))


def _in_squares(b: Builder, encoder: Encoder, side: int) -> Patches:
    pixels = b.input("pixel_values", "f32", ("patches", encoder.input_width))
    # With a first axis of 1, genai sends one image at a time.
    grid = b.input("image_grid_thw", "i64", (1, 3))
    across = b("Div", b("Gather", grid, 2, axis=1), side)
    index = counting(b, 0, b("Shape", pixels, end=1))
    square, within = divided(b, index, side * side)
    corner, offset = divided(b, square, across), divided(b, within, side)
    y, x = (b("Add", b("Mul", at, side), on) for at, on in zip(corner, offset, strict=True))
    return Patches(pixels, x, y)


def _each_image(
    b: Builder, encoder: Encoder, layout: patches.WholeImages, encode: Encode, element: Element
) -> Value:
    """One after another, so that memory does not follow their number."""
    patch, count = layout.patch, layout.side // layout.patch
    channels = encoder.input_width // patch**2
    images = b.input("pixel_values", "f32", ("images", channels, layout.side, layout.side))
    places = counting(b, 0, b.const([count * count]))
    y, x = divided(b, places, count)
    cut = b("Reshape", images, [0, channels, count, patch, count, patch])
    cut = b("Transpose", cut, perm=[0, 2, 4, 1, 3, 5])

    def image(index: Value, going: Value) -> list[Value]:
        own = b("Gather", cut, index)
        features = encode(Patches(b("Reshape", own, [-1, encoder.input_width]), x, y))
        features.element = element
        return [b("Identity", going), features]

    body = b.body("image", image, [Value("index", "i64", ()), Value("going", "bool", ())])
    return b("Loop", b("Squeeze", b("Shape", images, end=1)), b.const(True, "bool"), body=body)
