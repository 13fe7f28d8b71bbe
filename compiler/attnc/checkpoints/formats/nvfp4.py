"""NVFP4: 4-bit floats, in blocks of 16 with an FP8 scale, and one more scale for the matrix."""

from __future__ import annotations

from dataclasses import dataclass

from attnc.checkpoints.computed import like
from attnc.checkpoints.formats.coded import Coded, Floats, Parts
from attnc.checkpoints.formats.fp8 import widened
from attnc.checkpoints.formats.mxfp4 import scaled
from attnc.checkpoints.formats.scheme import Scheme
from attnc.checkpoints.shards import BYTES, FLOATS, Entry

_BLOCK = 16
# Those of ModelOpt that change nothing but the weights and the rounding of activations.
_ALGORITHMS = ("nvfp4", "w4a16_nvfp4", "fp8", "fp8_per_channel_per_token", "mixed_precision")


@dataclass(frozen=True)
class Nvfp4(Coded):
    """ModelOpt's `overall` scale multiplies, and that of compressed-tensors `divides`."""

    codes: Entry
    scales: Entry
    overall: Entry
    divides: bool

    @property
    def label(self) -> str:
        return "NVFP4"

    def decode(self, first: int, last: int) -> Floats:
        codes, scales = (part.rows(self.size[0], first, last) for part in (self.codes, self.scales))
        scales, overall = widened(scales, self.scales.dtype), float(self.overall.whole().item())
        return scaled(codes, scales / overall if self.divides else scales * overall)


def check_modelopt(scheme: Scheme) -> None:
    for section in (scheme, *scheme.sections("quantized_layers")):
        if section.word("quant_algo", "nvfp4") not in _ALGORITHMS:
            raise scheme.unsupported(f"ModelOpt's `{section.get('quant_algo')}`")


def read(parts: Parts, _: Scheme) -> Nvfp4:
    divides = parts.has("weight_packed")
    codes = parts.take("weight_packed" if divides else "weight", [BYTES], (None, None))
    rows, columns = codes.shape[0], 2 * codes.shape[1]
    if columns % _BLOCK:
        raise parts.inconsistent(f"blocks of {_BLOCK} do not divide its {columns} columns")
    scales = parts.take("weight_scale", ["F8_E4M3"], (rows, columns // _BLOCK))
    overall = parts.take("weight_global_scale" if divides else "weight_scale_2", FLOATS)
    parts.require(overall, (1,) * len(overall.shape))
    return Nvfp4(*like(codes, (rows, columns)), codes, scales, overall, divides)
