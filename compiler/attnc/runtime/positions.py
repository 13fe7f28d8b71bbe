"""RoPE positions with three axes, which an image moves apart from the slots of a cache."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from attnc.diagnostics import error
from attnc.runtime.images import Image
from attnc.runtime.session import Array, Rows


class Positions:
    """Each row's tokens as [t, y, x]. After an image, text goes on from its largest count."""

    def __init__(self, batch: int, token: int) -> None:
        self._token = token
        self._rows: list[list[tuple[int, int, int]]] = [[] for _ in range(batch)]

    def of_step(self, lengths: Sequence[int], step: Rows, images: Sequence[Image]) -> Array:
        """[3, batch, width] for a step after `lengths` tokens. Anything held beyond is dropped."""
        left = iter(images)
        found = np.zeros((len(step), max(map(len, step)), 3), np.int64)
        for index, (held, row) in enumerate(zip(self._rows, step, strict=True)):
            del held[lengths[index] :]
            start = max(held[-1]) + 1 if held else 0
            held += self._counted(row, start, left if images else None)
            found[index, : len(row)] = held[lengths[index] :]
        return np.ascontiguousarray(found.transpose(2, 0, 1))

    def _counted(
        self, row: Sequence[int], start: int, images: Iterator[Image] | None
    ) -> list[tuple[int, int, int]]:
        counted: list[tuple[int, int, int]] = []
        while (at := len(counted)) < len(row):
            rows = columns = 1
            if images and row[at] == self._token:
                image = next(images)
                rows, columns = image.rows, image.columns
                if list(row[at : at + image.tokens]) != [self._token] * image.tokens:
                    message = (
                        f"an image of {image.tokens} tokens has no unbroken run of placeholders"
                    )
                    raise error(message, hint="give the images in the order of their placeholders")
            counted += [(start, start + y, start + x) for y, x in np.ndindex(rows, columns)]
            start += max(rows, columns)
        return counted
