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
    """Sylvester's, for a power of two. It is symmetric, and its square is `size` times identity."""
    return [[(-1) ** (i & j).bit_count() for j in range(size)] for i in range(size)]
