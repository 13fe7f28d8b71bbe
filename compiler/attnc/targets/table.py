"""`table.toml` as typed data: the known releases, and what each can do."""

from __future__ import annotations

import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from attnc.options import DTYPES, DType, Provider

Product = Literal["ort", "genai"]


@dataclass(frozen=True, order=True)
class Version:
    """A release such as 1.28 or 0.16.0. With no patch number it means the series' last patch."""

    parts: tuple[int, ...]

    @staticmethod
    def parse(text: str) -> Version:
        if not re.fullmatch(r"[0-9]{1,4}(\.[0-9]{1,4}){1,2}", text):
            raise ValueError(f"not a release number: {text!r}")
        return Version(tuple(map(int, text.split("."))))

    @property
    def series(self) -> Version:
        return Version(self.parts[:2])

    def reaches(self, other: Version) -> bool:
        """Whether this is `other` or later."""
        return self.parts >= other.parts[: len(self.parts)]

    def __str__(self) -> str:
        return ".".join(map(str, self.parts))


@dataclass(frozen=True)
class Release:
    wheel: str
    opset: int


@dataclass(frozen=True)
class Row:
    provider: Provider | None
    dtypes: tuple[DType, ...]
    opsets: tuple[int, ...] | None
    since: Version | None
    until: Version | None
    otherwise: Literal["wrong", "nan", "error", "slow"]
    basis: Literal["measured", "traced", "read"]
    evidence: str

    def holds(self, release: Version) -> bool:
        """Whether this very release has the capability, whatever later ones do."""
        started = self.since is not None and release.reaches(self.since)
        return started and (self.until is None or self.until.reaches(release))

    @property
    def floor(self) -> Version | None:
        """The release from which every later one has the capability."""
        return None if self.until else self.since


@dataclass(frozen=True)
class Capability:
    """`opset` is the lowest in which a graph can express it."""

    name: str
    summary: str
    product: Product
    opset: int
    rows: tuple[Row, ...]

    def row(self, provider: Provider, dtype: DType, opset: int) -> Row | None:
        for row in self.rows:
            here = row.provider in (None, provider) and dtype in row.dtypes
            if here and (row.opsets is None or opset in row.opsets):
                return row
        return None


@dataclass(frozen=True)
class CudaOperators:
    """Operators with a CUDA kernel for these element types, given the capability `needs`."""

    names: Sequence[str]
    types: Sequence[str]
    needs: str = "attention"


def _row(data: Mapping[str, Any]) -> Row:
    return Row(
        provider=data.get("provider"),
        dtypes=tuple(data.get("dtypes", DTYPES)),
        opsets=tuple(data["opsets"]) if "opsets" in data else None,
        since=Version.parse(data["since"]) if "since" in data else None,
        until=Version.parse(data["until"]) if "until" in data else None,
        otherwise=data.get("otherwise", "error"),
        basis=data["basis"],
        evidence=data["evidence"],
    )


_DATA = tomllib.loads(Path(__file__).with_name("table.toml").read_text(encoding="utf-8"))

LOWEST_OPSET: int = _DATA["opsets"]["lowest"]
OPSET_CEILING: int = _DATA["opsets"]["ceiling"]
IR_VERSIONS: Mapping[int, int] = {int(k): v for k, v in _DATA["opsets"]["ir_version"].items()}
RELEASES: Mapping[Version, Release] = {
    Version.parse(series): Release(**fields) for series, fields in _DATA["onnxruntime"].items()
}
GENAI_RELEASES: Mapping[Version, Version] = {
    Version.parse(genai): Version.parse(ort) for genai, ort in _DATA["genai"].items()
}
CAPABILITIES: Mapping[str, Capability] = {
    name: Capability(
        name,
        fields["summary"],
        fields.get("product", "ort"),
        fields.get("opset", LOWEST_OPSET),
        tuple(map(_row, fields["rows"])),
    )
    for name, fields in _DATA["capability"].items()
}
CUDA_OPERATORS = tuple(CudaOperators(**fields) for fields in _DATA["cuda_operators"])
NAMES: tuple[str, ...] = tuple(CAPABILITIES)
OLDEST, NEWEST = min(RELEASES), max(RELEASES)
OLDEST_GENAI, NEWEST_GENAI = min(GENAI_RELEASES), max(GENAI_RELEASES)


def is_newer(one: str, other: str) -> bool:
    """For any two version texts, by their leading numbers."""
    first, second = ([int(n) for n in re.findall(r"[0-9]{1,9}", v)[:3]] for v in (one, other))
    return first >= second and one != other
