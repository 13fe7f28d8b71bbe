"""Images as arrays, in each of the three ways that an encoder can take them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from attnc.diagnostics import error
from attnc.manifest import ImagesEntry, MediaEntry
from attnc.runtime.session import MediaInputs

PIXELS, PATCH_POSITIONS, GRIDS = "pixel_values", "pixel_position_ids", "image_grid_thw"
NAMES = {"list": (PIXELS, PATCH_POSITIONS), "grid": (PIXELS, GRIDS), "whole": (PIXELS,)}

_LOOSE_GRID = 4  # small enough for any table of patch positions


@dataclass(frozen=True)
class Image:
    """One image's inputs, and the rows and columns of its tokens."""

    inputs: MediaInputs
    rows: int
    columns: int

    @property
    def tokens(self) -> int:
        return self.rows * self.columns


def described(entry: MediaEntry) -> ImagesEntry:
    """An entry without `images` stands for a list of patches, each of which is a token."""
    return entry.get("images") or {
        "inputs": "list",
        "merge": 1,
        "side": None,
        "patch": None,
        "marker": [entry["image_token"]],
        "mixes_patches": False,
        "spatial": False,
    }


def split(media: MediaInputs, entry: MediaEntry) -> list[Image]:
    """The images in checked arrays' order, if the arrays fit the encoder."""
    kind = described(entry)["inputs"]
    given = {name for names in NAMES.values() for name in names if name in media}
    if extra := min(given - set(NAMES[kind]), default=None):
        takes = " and ".join(f"`{name}`" for name in NAMES[kind])
        raise error(f"this model's images have no `{extra}`", hint=f"it takes {takes}")
    return {"list": _listed, "grid": _gridded, "whole": _whole}[kind](media, entry) if given else []


def _listed(media: MediaInputs, entry: MediaEntry) -> list[Image]:
    pixels, places = (_shape(media, name) for name in (PIXELS, PATCH_POSITIONS))
    if pixels[2:] != [entry["patch_width"]] or places != [*pixels[:2], 2]:
        raise error(
            f"`{PIXELS}` has shape {pixels} and `{PATCH_POSITIONS}` {places}",
            hint=f"they must be [images, patches, {entry['patch_width']}] and [images, patches, 2]",
        )
    images, side = [], described(entry)["merge"]
    for index, own in enumerate(media[PATCH_POSITIONS]):
        real = own[own[:, 0] >= 0]
        inputs = {name: media[name][index : index + 1] for name in NAMES["list"]}
        if not described(entry)["mixes_patches"]:
            images.append(Image(inputs, 1, len(real)))
            continue
        columns, rows = (real.max(axis=0, initial=-1) + 1).tolist()
        fills = 0 < len(real) == len(np.unique(real, axis=0)) == rows * columns and real.min() == 0
        if not fills or rows % side or columns % side:
            message = f"the patches of image {index} do not fill a grid of squares of {side} a side"
            raise error(message, hint=f"`{PATCH_POSITIONS}` has each [x, y] once, then -1")
        images.append(Image(inputs, rows // side, columns // side))
    return images


def _gridded(media: MediaInputs, entry: MediaEntry) -> list[Image]:
    pixels, grids, side = _shape(media, PIXELS), _shape(media, GRIDS), described(entry)["merge"]
    if pixels[1:] != [entry["patch_width"]] or grids[1:] != [3]:
        raise error(
            f"`{PIXELS}` has shape {pixels} and `{GRIDS}` {grids}",
            hint=f"they must be [patches, {entry['patch_width']}] and [images, 3]",
        )
    images, start = [], 0
    sizes = media[GRIDS].prod(axis=1)
    # genai's processor pads each image to the longest.
    padded = len(sizes) > 0 and pixels[0] == len(sizes) * sizes.max()
    for grid in media[GRIDS]:
        frames, rows, columns = grid.tolist()
        if frames != 1 or min(rows, columns) < 1 or rows % side or columns % side:
            hint = f"an image is [1, rows, columns], both multiples of {side}; video is not taken"
            raise error(f"`{GRIDS}` has the grid {grid.tolist()}", hint=hint)
        inputs = {PIXELS: media[PIXELS][start : start + rows * columns], GRIDS: grid[None]}
        images.append(Image(inputs, rows // side, columns // side))
        start += int(sizes.max()) if padded else rows * columns
    if start != pixels[0]:
        raise error(f"`{GRIDS}` counts {start} patches, and `{PIXELS}` has {pixels[0]}")
    return images


def _whole(media: MediaInputs, entry: MediaEntry) -> list[Image]:
    shape, count = _whole_shape(entry)
    if _shape(media, PIXELS)[1:] != shape:
        wanted = ", ".join(map(str, shape))
        message = f"`{PIXELS}` has shape {_shape(media, PIXELS)}"
        raise error(message, hint=f"it must be [images, {wanted}]")
    return [Image({PIXELS: pixels[None]}, count, count) for pixels in media[PIXELS]]


def _whole_shape(entry: MediaEntry) -> tuple[list[int], int]:
    """An image's shape, and its tokens on a side."""
    side, patch = described(entry)["side"], described(entry)["patch"]
    assert side and patch
    shape = [entry["patch_width"] // patch**2, side, side]
    return shape, side // patch // described(entry)["merge"]


def _shape(media: MediaInputs, name: str) -> list[int]:
    return list(media[name].shape) if name in media else []


def made_up(entry: MediaEntry, sizes: Sequence[int], random: np.random.Generator) -> MediaInputs:
    """Random images, wide and tall in turn, each of about so many tokens if the encoder allows."""
    images, width = described(entry), entry["patch_width"]
    if images["inputs"] == "whole":
        return {PIXELS: random.random((len(sizes), *_whole_shape(entry)[0]), np.float32)}
    side = images["merge"]
    wide = [(side * (rows := math.isqrt(size - 1) or 1), side * (size // rows)) for size in sizes]
    grids = [grid[:: -1 if index % 2 else 1] for index, grid in enumerate(wide)]
    if images["inputs"] == "grid":
        pixels = random.random((sum(map(math.prod, grids)), width), np.float32)
        return {PIXELS: pixels, GRIDS: np.array([(1, *grid) for grid in grids], np.int64)}
    if images["mixes_patches"]:
        each = [np.array([(x, y) for y, x in np.ndindex(grid)]) for grid in grids]
    else:
        each = [random.integers(_LOOSE_GRID, size=(size, 2)) for size in sizes]
    longest = max(map(len, each)) + side * side
    places = np.stack(
        [np.pad(p, [(0, longest - len(p)), (0, 0)], constant_values=-1) for p in each]
    )
    pixels = random.random((len(sizes), longest, width), np.float32) * (places[..., :1] >= 0)
    return {PIXELS: pixels, PATCH_POSITIONS: places.astype(np.int64)}


def placeholders(entry: MediaEntry, image: Image) -> tuple[int, ...]:
    """The image's tokens, with those around them that the runtime needs to find its grid."""
    token, marker = entry["image_token"], described(entry)["marker"]
    own = (token,) * image.tokens
    return (marker[0], *own, *marker[2:]) if described(entry)["inputs"] == "grid" else own
