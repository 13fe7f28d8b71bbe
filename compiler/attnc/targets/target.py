"""A target: the runtime that a model is compiled for, and what the table says it can do."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from attnc.diagnostics import Diagnostic, Span, error, warning
from attnc.options import DTYPES, DType, Io, Provider, Quant, StateType
from attnc.targets import table
from attnc.targets.table import CAPABILITIES, Row, Version

__all__ = ["Target", "Version", "resolve"]


@dataclass(frozen=True)
class Target:
    """`ort` and `genai` are floors: the model is to run on them and on every later release.

    `contrib` is None where the spec leaves it to planning.
    """

    name: str
    provider: Provider
    ort: Version
    genai: Version
    opset: int
    opset_stated: bool
    dtype: DType
    quant: Quant
    quant_overrides: tuple[tuple[str, Quant], ...]
    contrib: bool | None = None
    int8_cache: bool = False
    text_only: bool = False
    io: Io = "genai"
    dtype_is_open: bool = False  # it was written for another provider, and no flag chose one

    @property
    def cache_dtype(self) -> StateType:
        return "int8" if self.int8_cache else self.dtype

    @property
    def computes_in_16_bits(self) -> bool:
        """A provider with no bf16 kernels widens f16 too, and so cannot overflow."""
        return replace(self, dtype="bf16").first_with("attention_dtype") is not None

    @property
    def ir_version(self) -> int:
        return table.IR_VERSIONS[self.opset]

    @property
    def highest_opset(self) -> int:
        """The highest opset that the pinned release loads, whatever attnc's ceiling."""
        return _highest_opset(self.ort)

    def pinned_after(self, release: str) -> bool:
        """Whether the pin is a later series of ORT than that one."""
        return not Version.parse(release).series.reaches(self.ort.series)

    def supports(self, name: str) -> bool:
        """Whether the pinned release and every later known one have the capability."""
        return self.opset >= CAPABILITIES[name].opset and self._released(name)

    def first_with(self, name: str) -> str | None:
        """The release, of ORT or of genai, from which this provider and dtype have it."""
        floor = self._floor(name)
        return str(floor) if floor else None

    def lack(self, name: str) -> str:
        """A phrase that says what is missing, and what has it."""
        capability, first = CAPABILITIES[name], self.first_with(name)
        lacks = f"lacks `{name}` ({capability.summary})"
        if capability.product == "genai":
            needs = table.GENAI_RELEASES[Version.parse(first)] if first else None
            newer = f", with ORT {needs.series}" if needs and not self.ort.reaches(needs) else ""
            return f"genai {self.genai} {lacks}; {first or 'no known release'} has it{newer}"
        if self._released(name):
            return f"opset {self.opset} {lacks}; opset {capability.opset} has it"
        row = self.row(name)
        by_dtype = any(r.provider == self.provider for r in capability.rows) and (
            row is None or len(row.dtypes) < len(DTYPES)
        )
        where = f"ORT {self.ort} on {self.provider}" + (f" in {self.dtype}" if by_dtype else "")
        if row and row.until:
            return f"{where} cannot rely on `{name}` ({capability.summary}): it ends in {row.until}"
        other = next((dtype for dtype in DTYPES if replace(self, dtype=dtype).supports(name)), None)
        return f"{where} {lacks}; {first or other or 'no known release'} has it"

    def to_blame(self, name: str) -> str:
        """The field of the target that keeps it from having the capability."""
        if self._released(name):
            return "opset"
        return CAPABILITIES[name].product if self.first_with(name) else "dtype"

    def oldest_for(self, names: Iterable[str]) -> tuple[str, str]:
        """The oldest ORT and genai that load this target's opset and have all the capabilities."""
        loading = min(v for v, release in table.RELEASES.items() if release.opset >= self.opset)
        oldest = {"ort": loading, "genai": table.OLDEST_GENAI}
        for name in ("attention", *names):
            product = CAPABILITIES[name].product
            oldest[product] = max(oldest[product], self._floor(name) or self._pin(name))
        return str(oldest["ort"]), str(oldest["genai"])

    def newest_silent(self, names: Iterable[str]) -> str | None:
        """Of the capabilities whose absence gives wrong results, the one that came last.

        A release that has it has the others too, so one check can stand for them all.
        """
        floors = {
            name: row.floor
            for name in sorted(names)
            if (row := self.row(name)) and row.otherwise == "wrong" and row.floor
        }
        loading = Version.parse(self.oldest_for(())[0])
        return max((n for n in floors if floors[n] > loading), key=floors.__getitem__, default=None)

    def expects(self, name: str) -> bool:
        """Whether the pinned release itself has the capability, at an opset that can express it."""
        row = self.row(name)
        return row is not None and row.holds(self._pin(name))

    def row(self, name: str) -> Row | None:
        return CAPABILITIES[name].row(self.provider, self.dtype, self.opset)

    def _floor(self, name: str) -> Version | None:
        row = self.row(name)
        return row.floor if row else None

    def _pin(self, name: str) -> Version:
        return self.genai if CAPABILITIES[name].product == "genai" else self.ort

    def _released(self, name: str) -> bool:
        floor = self._floor(name)
        return floor is not None and self._pin(name).reaches(floor)


def resolve(
    *,
    name: str,
    provider: Provider,
    ort: str,
    genai: str | None,
    opset: int | None,
    dtype: DType,
    quant: Quant,
    quant_overrides: Iterable[tuple[str, Quant]],
    spans: Mapping[str, Span],
    contrib: bool | None = None,
    cache_dtype: StateType | None = None,
    text_only: bool = False,
    io: Io = "genai",
    dtype_is_open: bool = False,
) -> tuple[Target, list[Diagnostic]]:
    """Check a target's fields against the table and fill in the defaults. Also returns warnings."""
    pin, warnings = _pin("ORT", ort, table.OLDEST, table.NEWEST, spans.get("ort"))
    driver = default_genai(pin)
    if genai is not None:
        span = spans.get("genai")
        driver, more = _pin("genai", genai, table.OLDEST_GENAI, table.NEWEST_GENAI, span)
        warnings += more + _forced_pair(pin, driver, span)
    target = Target(
        name=name,
        provider=provider,
        ort=pin,
        genai=driver,
        opset=_opset(pin, opset, spans.get("opset")),
        opset_stated=opset is not None,
        dtype=dtype,
        quant=quant,
        quant_overrides=tuple(quant_overrides),
        contrib=contrib,
        text_only=text_only,
        io=io,
        dtype_is_open=dtype_is_open,
        int8_cache=cache_dtype == "int8",
    )
    if cache_dtype not in (None, target.cache_dtype):
        message = f"a model in {dtype} cannot have a cache in {cache_dtype}"
        raise error(message, spans.get("cache_dtype"), f"use int8 or {dtype} for the cache")
    if target.int8_cache and not target.supports("int8_cache"):
        span = spans.get("cache_dtype") or spans.get("ort")
        raise error(f"the cache cannot be int8: {target.lack('int8_cache')}", span)
    if not target.supports("attention"):
        raise error(
            f"ORT {pin} has no Attention kernel on {provider}",
            spans.get("ort") or spans.get("provider"),
            f'pin ort = "{target.first_with("attention")}" or later, or use the cpu provider',
        )
    if target.first_with("attention_dtype") is None:
        raise error(
            f"ORT cannot run {dtype} on {provider}",
            spans.get("dtype") or spans.get("provider"),
            f"use f32, which holds every {dtype} weight exactly, or the cuda provider",
            [f"it has no {dtype} kernel there for Attention, RotaryEmbedding or RMSNormalization"],
        )
    return target, warnings


def bare_release(provider: Provider, ort: str) -> tuple[Target, list[Diagnostic]]:
    """A release to ask the table about, even one that no model can be compiled for."""
    pin, warnings = _pin("ORT", ort, table.OLDEST, table.NEWEST, None)
    dtype: DType = "f16" if provider == "cuda" else "f32"
    opset = _opset(pin, None, None)
    target = Target(provider, provider, pin, default_genai(pin), opset, False, dtype, "none", ())
    return target, warnings


def default_genai(ort: Version) -> Version:
    """The newest known genai whose wheel installs beside that ORT."""
    fitting = (genai for genai, needs in table.GENAI_RELEASES.items() if ort.reaches(needs))
    return max(fitting, default=table.OLDEST_GENAI)


def _pin(
    product: str, text: str, oldest: Version, newest: Version, span: Span | None
) -> tuple[Version, list[Diagnostic]]:
    try:
        pin = Version.parse(text.strip())
    except ValueError:
        hint = f'write it like "{newest}"; a pin is a floor, so it needs no range'
        raise error(f"`{text}` is not a release of {product}", span, hint) from None
    if not pin.reaches(oldest):
        hint = f'pin a release from "{oldest}" to "{newest}"'
        raise error(f"{product} {pin} is older than any that attnc supports", span, hint)
    if newest.reaches(pin.series):
        return pin, []
    message = f"{product} {pin} is newer than attnc's table, so it is planned as {newest}"
    return pin, [warning(message, span, "upgrade attnc, or run `attnc probe` on that release")]


def _forced_pair(ort: Version, genai: Version, span: Span | None) -> list[Diagnostic]:
    needs = max(n for known, n in table.GENAI_RELEASES.items() if genai.series >= known.series)
    if ort.reaches(needs) or genai == default_genai(ort):
        return []
    message = f"the wheel of genai {genai} asks for ORT {needs} or later, and the pin is {ort}"
    return [warning(message, span, f"genai {default_genai(ort)} installs with ORT {ort}")]


def _highest_opset(ort: Version) -> int:
    return table.RELEASES[max(known for known in table.RELEASES if ort.reaches(known))].opset


def _opset(ort: Version, stated: int | None, span: Span | None) -> int:
    loads = _highest_opset(ort)
    default = min(loads, table.OPSET_CEILING)
    if stated is None:
        return default
    hint = f"use opset {default}"
    if stated < table.LOWEST_OPSET:
        raise error(f"opset {stated} has no Attention operator", span, hint)
    if stated > table.OPSET_CEILING:
        why = f"above it, ORT {table.NEWEST} expands each Attention into many unfused nodes"
        raise error(
            f"opset {stated} is above the ceiling of {table.OPSET_CEILING}", span, hint, [why]
        )
    if stated > loads:
        first = min(known for known, release in table.RELEASES.items() if release.opset >= stated)
        raise error(f"ORT {ort} cannot load opset {stated}", span, f'{hint}, or pin "{first}"')
    return stated
