"""ORT's integer matrix product, and the way to it from weights that are quantised in blocks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from attnc.emission.graph import Builder, Value
from attnc.lowering.hadamard import LARGEST_WEIGHT, hadamard
from attnc.lowering.storage import Blob, Quantised

_LARGEST_INPUT = 127


def integer_product(
    b: Builder, x: Value, columns: int, run: int, weights: Value, scales: Value
) -> Value:
    """`x` is f32. `weights` is int8 [columns padded to whole runs, outputs], already rotated."""
    if padding := -columns % run:
        x = b("Pad", x, [0, 0, 0, padding])
    # The factor makes a token's largest value its scale, and undoes both rotations' growth.
    matrix = [[sign / (run * _LARGEST_INPUT) for sign in row] for row in hadamard(run)]
    runs = b("MatMul", b("Reshape", x, [-1, run]), b.const(matrix, "f32"), name="rotate")
    x = b("Reshape", runs, [-1, columns + padding])
    # A token of zeros gets arbitrary codes, and a scale of 0.
    largest, middle = b("ReduceMax", b("Abs", x), [1]), b.const(_LARGEST_INPUT + 1, "u8")
    codes = b("QuantizeLinear", b("Div", x, largest), b.const(1 / _LARGEST_INPUT, "f32"), middle)
    operands = codes, weights, largest, scales, middle
    return b.several("MatMulIntegerToFloat", 1, *operands, domain="com.microsoft")[0]


def integer_weights(
    b: Builder, matrix: Quantised, x: Value, row_scales: Value, stored: Callable[[Blob], Value]
) -> Value:
    """The matrix as `integer_product` takes it, made when the step has reached `x`.

    One QLinearMatMul rotates each run of codes, applies its block's scale and rounds the result.
    That takes half the time of doing so in floats. Every node here also adds to the time to load.
    """
    (rows, blocks, size), run = matrix.codes.shape, matrix.run
    runs = matrix.block // run
    # A shape that depends on the step keeps ORT from making every matrix as it loads the model.
    unchanged = b("Min", b("Shape", x, end=1), [0] * 4)

    def transposed(blob: Blob, *within: int) -> Value:
        view = stored(replace(blob, shape=(*blob.shape[:2], *within)))
        return b("Transpose", b("Reshape", view, unchanged), perm=[1, 2, 3, 0])

    codes, scales = transposed(matrix.codes, runs, size // runs), transposed(matrix.scales, 1, 1)
    scales = b(
        "Div", scales if matrix.scales.element == "f32" else b.cast(scales, "f32"), row_scales
    )
    shape, factor = [blocks, runs, 1, rows], 17 if matrix.bits == 4 else 1
    if matrix.zeros:
        zeros = _one_to_a_byte(b, transposed(matrix.zeros, 1, 1), matrix)
        centres = b("Expand", b("Mul", zeros, b.const(factor, "u8")), shape)
    else:
        zero = 2 ** (matrix.bits - 1)
        zeros, key = b.const(zero, "u8"), ("centres", zero, *shape)
        centres = b.folded(
            key, "/weights/centres", lambda: b("Expand", b.const(zero * factor, "u8"), shape)
        )
    rotation, unit = hadamard(run), 1.0
    if matrix.bits == 4:
        # Masks are slow. A byte is 16·high + low, and times 16 it wraps to 16·low. With the zero
        # point z added to the latter, both lie about 17·z, and the rotation can part them.
        lows = b("Add", b("Mul", codes, b.const(16, "u8")), zeros)
        codes = b("Concat", lows, codes, axis=2)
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
    signed = b.cast(b("Sub", rounded, middle), "int8")
    whole = b("Reshape", signed, [-1, rows])
    used = matrix.columns + -matrix.columns % run
    return whole if used == blocks * matrix.block else b("Slice", whole, [0], [used])


def _for_nibbles(row: list[int]) -> list[int]:
    """256 times a row of the rotation, for a run's 16·low values followed by its bytes."""
    pairs = list(zip(row[::2], row[1::2], strict=True))
    return [16 * low - high for low, high in pairs] + [16 * high for _, high in pairs]


def _one_to_a_byte(b: Builder, zeros: Value, matrix: Quantised) -> Value:
    """Zero points as [blocks, 1, 1, rows]."""
    if matrix.bits == 8:
        return zeros
    rows, blocks, _ = matrix.codes.shape
    low = b("BitwiseAnd", zeros, b.const(15, "u8"))
    high = b("BitShift", zeros, b.const(4, "u8"), direction="RIGHT")
    return b("Slice", b("Reshape", b("Concat", low, high, axis=1), [-1, 1, 1, rows]), [0], [blocks])
