"""ORT's integer matrix product, and the way to it from weights that are quantised in blocks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from attnc.emission.graph import Builder, Element, Value
from attnc.lowering.hadamard import LARGEST_WEIGHT, hadamard
from attnc.lowering.storage import Blob, Quantised

_LARGEST_INPUT = 127
# Weights that ORT has not packed are multiplied in many passes over the result. A wide result
# leaves the processor's cache between them, and takes up to twice as long as one in slabs.
_WIDE, _SLAB = 2048, 256

Stored = Callable[[Blob], Value]


def integer_product(b: Builder, x: Value, columns: int, run: int, *weights: Value) -> Value:
    """`x` is f32. `weights` are the rotated int8 [columns padded to whole runs, outputs], each
    output's scale and, if they have an axis of slabs in front, zero points."""
    if padding := -columns % run:
        x = b("Pad", x, [0, 0, 0, padding])
    # The factor makes a token's largest value its scale, and undoes both rotations' growth.
    matrix = [[sign / (run * _LARGEST_INPUT) for sign in row] for row in hadamard(run)]
    runs = b("MatMul", b("Reshape", x, [-1, run]), b.const(matrix, "f32"), name="rotate")
    x = b("Reshape", runs, [-1, columns + padding])
    # A token of zeros gets arbitrary codes, and a scale of 0.
    largest, middle = b("ReduceMax", b("Abs", x), [1]), b.const(_LARGEST_INPUT + 1, "u8")
    codes = b("QuantizeLinear", b("Div", x, largest), b.const(1 / _LARGEST_INPUT, "f32"), middle)
    operands = codes, weights[0], largest, weights[1], middle, *weights[2:]
    return b.several("MatMulIntegerToFloat", 1, *operands, domain="com.microsoft")[0]


def converted_product(b: Builder, x: Value, matrix: Quantised, stored: Stored) -> Value:
    """The same for quantised blocks. `stored` gives a blob's bytes in any shape."""
    assert matrix.row_scales
    rows = matrix.codes.shape[0]
    width = _SLAB if rows > _WIDE and rows % _SLAB == 0 else rows
    slabs, used = rows // width, matrix.columns + -matrix.columns % matrix.run
    sizes = stored(replace(matrix.row_scales, shape=(slabs, 1, 1, 1, width)))
    made = _integer_weights(b, x, matrix, sizes, stored, width)
    weights = b("Reshape", made, [slabs, -1, width] if slabs > 1 else [-1, width])
    if used < matrix.codes.shape[1] * matrix.block:
        weights = b("Slice", weights, [0], [used], [-2])
    if slabs == 1:
        return integer_product(b, x, matrix.columns, matrix.run, weights, stored(matrix.row_scales))
    # Without zero points of the same shape, ORT would give every slab the first one's scales.
    scales = stored(replace(matrix.row_scales, shape=(slabs, 1, width)))
    zeros = _filled(b, 0, "int8", [slabs, 1, width])
    result = integer_product(b, x, matrix.columns, matrix.run, weights, scales, zeros)
    return b("Reshape", b("Transpose", result, perm=[1, 0, 2]), [-1, rows])


def _integer_weights(
    b: Builder, x: Value, matrix: Quantised, row_scales: Value, stored: Stored, width: int
) -> Value:
    """[slabs, blocks, runs, run, width] of int8, made when the step has reached `x`.

    One QLinearMatMul rotates each run of codes, applies its block's scale and rounds the result.
    That takes half the time of doing so in floats. Every node here also adds to the time to load.
    """
    (rows, blocks, size), runs = matrix.codes.shape, matrix.block // matrix.run
    # A shape that depends on the step keeps ORT from making every matrix as it loads the model.
    unchanged = b("Min", b("Shape", x, end=1), [0] * 5)

    def transposed(blob: Blob, *within: int) -> Value:
        view = stored(replace(blob, shape=(rows // width, width, blob.shape[1], *within)))
        return b("Transpose", b("Reshape", view, unchanged), perm=[0, 2, 3, 4, 1])

    codes, scales = transposed(matrix.codes, runs, size // runs), transposed(matrix.scales, 1, 1)
    scales = scales if matrix.scales.element == "f32" else b.cast(scales, "f32")
    scales, shape = b("Div", scales, row_scales), [rows // width, blocks, runs, 1, width]
    zero, factor = 2 ** (matrix.bits - 1), 17 if matrix.bits == 4 else 1
    if matrix.zeros:
        zeros = transposed(matrix.zeros, 1, 1)
        zeros = _one_to_a_byte(b, zeros, blocks, width) if matrix.bits == 4 else zeros
        centres = b("Expand", b("Mul", zeros, b.const(factor, "u8")), shape)
    else:
        zeros, centres = b.const(zero, "u8"), _filled(b, zero * factor, "u8", shape)
    rotation, unit = hadamard(matrix.run), 1.0
    if matrix.bits == 4:
        # Masks are slow. A byte is 16·high + low, and times 16 it wraps to 16·low. With the zero
        # point z added to the latter, both lie about 17·z, and the rotation can part them.
        lows = b("Add", b("Mul", codes, b.const(16, "u8")), zeros)
        codes = b("Concat", lows, codes, axis=3)
        rotation, unit = [_for_nibbles(row) for row in rotation], 1 / 256
    # Unsigned operands cannot saturate, and they give an unsigned result.
    offset, middle = -min(map(min, rotation)), b.const(LARGEST_WEIGHT + 1, "u8")
    rounded = b(
        "QLinearMatMul",
        b.const([[entry + offset for entry in row] for row in rotation], "u8"),
        b.const(unit, "f32"),
        b.const(offset, "u8"),
        codes,
        b("Expand", scales, shape) if runs > 1 else scales,
        centres,
        b.const(1.0, "f32"),
        middle,
    )
    return b.cast(b("Sub", rounded, middle), "int8")


def _filled(b: Builder, number: int, element: Element, shape: list[int]) -> Value:
    key = number, element, *shape
    return b.folded(key, "/weights/filled", lambda: b("Expand", b.const(number, element), shape))


def _for_nibbles(row: list[int]) -> list[int]:
    """256 times a row of the rotation, for a run's 16·low values followed by its bytes."""
    pairs = list(zip(row[::2], row[1::2], strict=True))
    return [16 * low - high for low, high in pairs] + [16 * high for _, high in pairs]


def _one_to_a_byte(b: Builder, zeros: Value, blocks: int, width: int) -> Value:
    low = b("BitwiseAnd", zeros, b.const(15, "u8"))
    high = b("BitShift", zeros, b.const(4, "u8"), direction="RIGHT")
    both = b("Reshape", b("Concat", low, high, axis=2), [0, -1, 1, 1, width])
    return b("Slice", both, [0], [blocks], [1])
