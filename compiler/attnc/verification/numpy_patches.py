"""The NumPy reference for an image's patches. A square of them is found by its coordinates."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from attnc.ir import patches
from attnc.runtime.images import GRIDS, PATCH_POSITIONS, PIXELS
from attnc.runtime.session import Array, MediaInputs


def images(layout: patches.Layout, media: MediaInputs) -> Iterator[tuple[Array, Array]]:
    """Each image's patches, and their [x, y]."""
    pixels = media[PIXELS].astype(np.float64)
    match layout:
        case patches.PatchList():
            for rows, places in zip(pixels, media[PATCH_POSITIONS], strict=True):
                yield rows[places[:, 0] >= 0], places[places[:, 0] >= 0]
        case patches.PatchGrid(merge=side):
            for _, height, width in media[GRIDS].tolist():
                squares = np.ndindex(height // side, width // side, side, side)
                places = np.array([(x * side + dx, y * side + dy) for y, x, dy, dx in squares])
                yield pixels[: len(places)], places
                pixels = pixels[len(places) :]
        case patches.WholeImages(side, n):
            places = np.array([(x, y) for y, x in np.ndindex(side // n, side // n)])
            for image in pixels:
                cut = [image[:, y * n : y * n + n, x * n : x * n + n].ravel() for x, y in places]
                yield np.array(cut), places


def merged(op: patches.Merge, rows: Array, places: Array) -> tuple[Array, Array]:
    """The squares' rows, and their [x, y]."""
    at, side = dict(zip(map(tuple, places.tolist()), rows, strict=True)), op.side
    across, down = (places.max(axis=0) + 1) // side
    squares = [(x, y) for y, x in np.ndindex(down, across)]
    parts = np.array(
        [
            [at[x * side + dx, y * side + dy] for dy, dx in np.ndindex(side, side)]
            for x, y in squares
        ]
    )
    return parts.mean(axis=1) if op.mean else parts.reshape(len(parts), -1), np.array(squares)


def token_positions(is_image: Array, grids: Iterator[Array]) -> Array:
    """[tokens, 3]: t, y and x. `grids` has the [x, y] of each image's tokens.

    An image's tokens count on from where it starts, and text resumes after the largest count.
    """
    positions: list[tuple[int, int, int]] = []
    start = 0
    while len(positions) < len(is_image):
        own = next(grids).tolist() if is_image[len(positions)] else [(0, 0)]
        positions += [(start, start + y, start + x) for x, y in own]
        start += 1 + max(map(max, own))
    return np.array(positions)
