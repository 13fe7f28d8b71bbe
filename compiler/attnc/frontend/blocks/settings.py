"""The `target` and `cache` blocks, with the options that override them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from attnc.diagnostics import AttncError, Diagnostic, Span, error
from attnc.frontend.blocks.fields import Fields, Mistakes
from attnc.frontend.evaluator import Evaluator
from attnc.frontend.kinds import COUNT, FLAG, LIST, TEXT, Given, Kind, kind, list_of
from attnc.frontend.modules import File
from attnc.frontend.values import is_number, is_whole
from attnc.ir.model import Cache
from attnc.options import (
    CACHE_DTYPES,
    DTYPES,
    FORMS,
    IOS,
    NEEDS,
    PROVIDERS,
    QUANTS,
    DType,
    Io,
    Need,
    Options,
    Provider,
    Quant,
    StateType,
    choose,
    spelling,
    token_count,
)
from attnc.syntax import tree
from attnc.targets.table import NEWEST
from attnc.targets.target import Target, resolve

_QUOTE_IT = 'as a number, 1.30 would be 1.3; write it in quotes, like "1.30"'
# Planning knows the limit.
_CAPACITY: Kind[int] = kind("a positive whole number", lambda value: is_whole(value) and value > 0)
_OVERRIDES = list_of(
    'a list of pairs like ["*.down_proj.weight", int8]',
    kind("a pair", lambda v: isinstance(v, tuple) and len(v) == 2 and isinstance(v[0], str)),
)


@dataclass(frozen=True)
class _Written:
    """A target block, before the capability table has seen it."""

    name: str = "default"
    provider: Provider = PROVIDERS[0]
    ort: str | None = None
    genai: str | None = None
    opset: int | None = None
    dtype: DType = "f32"
    quant: Quant = "none"
    quant_overrides: tuple[tuple[str, Quant], ...] = ()
    contrib: bool | None = None
    cache_dtype: StateType | None = None
    text_only: bool = False
    io: Io = "genai"
    dtype_is_open: bool = False
    spans: Mapping[str, Span] = field(default_factory=dict)


def read_target(
    evaluator: Evaluator, spec: File, options: Options, mistakes: Mistakes
) -> tuple[Target, list[Diagnostic], Mapping[str, Span]]:
    """The chosen target, its warnings and its spans. Other targets only add to `mistakes`."""
    blocks = {block.name.text: block for block in spec.module.blocks("target")}
    name = options.get("target")
    if name is None:
        name = _default_name(evaluator, spec, blocks, options.get("provider"))
    for other, block in blocks.items():
        if other != name:
            with mistakes.gathering():
                _read(evaluator, spec, block, pinned=options.get("ort") is not None)
    if name is None:
        written = _Written()
    elif name in blocks:
        written = _read(evaluator, spec, blocks[name], pinned=options.get("ort") is not None)
    else:
        listed = f"its targets are {', '.join(blocks)}" if blocks else "it has no `target` block"
        raise error(f"{spec.name} has no target `{name}`", hint=listed)
    written = _overridden(written, options)
    if written.ort is None:
        line = f'target cpu {{ provider = cpu, ort = "{NEWEST}" }}'
        raise error(f"{spec.name} has no target", hint=f"add `{line}`, or pass `--ort {NEWEST}`")
    target, warnings = resolve(**vars(written))
    return target, warnings, written.spans


def _default_name(
    evaluator: Evaluator, spec: File, blocks: Mapping[str, tree.Block], provider: str | None
) -> str | None:
    """The first target for the provider that is asked for, or else the first of all."""
    for name, block in blocks.items() if provider else ():
        stated = Fields(evaluator, spec, block).word("provider", "provider", PROVIDERS)
        if (stated or _Written.provider) == spelling(str(provider)):
            return name
    return next(iter(blocks), None)


def _read(evaluator: Evaluator, spec: File, block: tree.Block, pinned: bool) -> _Written:
    fields = Fields(evaluator, spec, block)
    written = _Written(
        name=block.name.text,
        provider=fields.word("provider", "provider", PROVIDERS) or _Written.provider,
        ort=fields.read("ort", _pin),
        genai=fields.read("genai", _pin),
        opset=fields.get("opset", COUNT),
        dtype=fields.word("dtype", "dtype", DTYPES) or "f32",
        quant=fields.word("quant", "quantisation", QUANTS) or "none",
        quant_overrides=fields.read("quant_overrides", _quant_overrides) or (),
        contrib=fields.get("contrib", FLAG),
        cache_dtype=fields.word("cache_dtype", "cache dtype", CACHE_DTYPES),
        text_only=fields.get("text_only", FLAG) or False,
        io=fields.word("io", "io", IOS) or _Written.io,
        spans=fields.spans,
    )
    fields.stop_if_any()
    if written.ort is None and not pinned:
        hint = f'add the oldest release that will run the model, like `ort = "{NEWEST}"`'
        raise error("this `target` block lacks `ort`", block.name.span, hint)
    return written


def _overridden(written: _Written, options: Options) -> _Written:
    changes: dict[str, Any] = {}
    given: Mapping[str, Any] = options
    for name, choices in (("provider", PROVIDERS), ("dtype", DTYPES), ("quant", QUANTS)):
        if given.get(name) is not None:
            changes[name] = choose(name, str(given[name]), choices)
    if given.get("cache_dtype") is not None:
        changes["cache_dtype"] = choose("cache dtype", str(given["cache_dtype"]), CACHE_DTYPES)
    for name in ("contrib", "text_only"):
        if given.get(name) is not None:
            if not isinstance(given[name], bool):
                raise error(f"`{name}` must be True or False, not {given[name]!r}")
            changes[name] = given[name]
    for name in ("ort", "genai"):
        if given.get(name) is not None:
            if not isinstance(given[name], str):
                raise error(f"`{name}` must be a text, not {given[name]!r}", hint=_QUOTE_IT)
            changes[name] = given[name]
    if given.get("opset") is not None:
        changes["opset"] = given["opset"]
    if changes.get("quant") == "none":  # the flag means no quantisation at all
        changes["quant_overrides"] = ()
    moved = changes.get("provider", written.provider) != written.provider
    changes["dtype_is_open"] = moved and "dtype" not in changes
    spans = {name: span for name, span in written.spans.items() if name not in changes}
    return replace(written, spans=spans, **changes)


def _pin(given: Given, what: str) -> str:
    if is_number(given.value):
        raise error(f"{what} must be a text, not the number {given.value}", given.span, _QUOTE_IT)
    return TEXT.take(given, what)


def _quant_overrides(given: Given, what: str) -> tuple[tuple[str, Quant], ...]:
    def quant(value: object) -> Quant:
        text = TEXT.take(Given("none" if value is None else value, given.span), "a quantisation")
        return choose("quantisation", text, QUANTS, given.span)

    return tuple((pattern, quant(value)) for pattern, value in _OVERRIDES.take(given, what))


def read_cache(
    evaluator: Evaluator, spec: File, options: Options
) -> tuple[Cache, Mapping[str, Span]]:
    fields = Fields(evaluator, spec, next(iter(spec.module.blocks("cache")), None))
    capacity = fields.read("capacity", _capacity)
    form = fields.word("form", "form", FORMS) or "auto"
    needs = fields.read("needs", _needs) or frozenset()
    with fields.gathering():
        if (count := options.get("capacity")) is not None:
            capacity = token_count("capacity", count)
            fields.spans.pop("capacity", None)
    with fields.gathering():
        if (word := options.get("form")) is not None:
            form = choose("form", word, FORMS)
            fields.spans.pop("form", None)
    with fields.gathering():
        words = (word for item in options.get("needs") or () for word in item.split(","))
        if asked := {choose("need", word, NEEDS) for word in words} - needs:
            needs |= asked
            fields.spans.pop("needs", None)
    fields.stop_if_any()
    return Cache(capacity, form, needs), fields.spans


def _capacity(given: Given, what: str) -> int:
    if isinstance(given.value, str):
        try:
            given = Given(token_count("capacity", given.value), given.span)
        except AttncError as mistake:
            raise AttncError(replace(mistake.diagnostics[0], span=given.span)) from None
    return _CAPACITY.take(given, what)


def _needs(given: Given, what: str) -> frozenset[Need]:
    items = (given.value,) if isinstance(given.value, str) else LIST.take(given, what)
    texts = (TEXT.take(Given(item, given.span), "a need") for item in items)
    return frozenset(choose("need", text, NEEDS, given.span) for text in texts)
