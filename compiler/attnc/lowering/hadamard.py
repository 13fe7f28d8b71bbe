"""The rotation that lets a product's operands be rounded with one scale for each whole row.

Each run of inputs is multiplied by a Hadamard matrix, and so are the weights that it meets. That
leaves the product as it was, and spreads an outlier over its run.
"""

from __future__ import annotations

from functools import cache

# Without VNNI, ORT adds two products of bytes in 16 bits, and larger weights would saturate that.
LARGEST_WEIGHT = 63


@cache
def hadamard(size: int) -> list[list[int]]:
    """For a power of two. It is symmetric, and its square is `size` times the identity.

    Sylvester's would gather a run's mean in one place. The Rudin-Shapiro signs spread that too.
    """
    signs = [(-1) ** (i & i >> 1).bit_count() for i in range(size)]
    return [
        [row * column * (-1) ** (i & j).bit_count() for j, column in enumerate(signs)]
        for i, row in enumerate(signs)
    ]
