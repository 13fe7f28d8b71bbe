"""Turns a `config.json` into the text of a spec, through the template for its `model_type`."""

from __future__ import annotations

import functools
import json
import re
import shlex
import traceback
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from attnc import limits, resources
from attnc.checkpoints import scaffold_text
from attnc.checkpoints.scaffold_config import Config, Reading, quote
from attnc.diagnostics import AttncError, Diagnostic, did_you_mean, error, raise_together, warning
from attnc.targets.table import NEWEST
from attnc.textfiles import read_json, read_text

_TEMPLATES = resources.STDLIB / "init"

# A key that no template knows is refused if its name suggests that it changes the logits.
_MATHEMATICAL = re.compile(
    r"rotary|alibi|theta|position|attn|attention|causal|bidirectional|window|sliding|mask"
    r"|sink|bias|norm|scal(e|ing|ar)|multipl|factor|softcap|logit|clip|clamp|activation|expert"
    r"|quant|embed|residual|parallel|hidden|intermediate|layer|head|mlp|ffn|glu|moe|lora"
    r"|rope(?![a-z])|(?<![a-z])(act|cap|dim|emb|eps|kv|qk|qkv|mup)(?![a-z])",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Draft:
    text: str
    warnings: tuple[Diagnostic, ...]


def draft(
    file: Path,
    weights: str,
    revision: str | None = None,
    *,
    template: Path | None = None,
    ignore: Iterable[str] = (),
) -> Draft:
    """The spec for the config in `file`. Every key is read, known to be harmless, or reported."""
    data = read_json(file)
    reading = Reading(weights, revision, frozenset(ignore))
    try:
        text = _render(data, Config(data, reading), template)
        left = dict(reading.unread(data))
        warnings = (*reading.warnings, *_judge(left, reading.ignore))
    except AttncError as refusal:
        where = f"while reading {file}"
        located = (replace(d, notes=(*d.notes, where)) for d in refusal.diagnostics)
        raise AttncError(*located) from None
    record = "".join(f"#   {quote(name)}: {quote(value)}\n" for name, value in left.items())
    if record:
        text += f"\n# These keys of config.json were left out:\n{record}"
    return Draft(text, warnings)


def _render(data: Mapping[str, Any], config: Config, template: Path | None) -> str:
    environment = _environment()
    common: Any = environment.get_template("macros/screen.jinja").module
    common.screen(config)
    if template is None:
        text = environment.get_template(_template_name(data)).render(config=config)
    else:
        text = _render_own(environment, template, config)
    lines = (scaffold_text.wrap(line.rstrip()) for line in text.split("\n"))
    return re.sub(r"\n{3,}", "\n\n", "\n".join(lines)).strip() + "\n"


@functools.cache
def _environment() -> jinja2.Environment:
    environment = ImmutableSandboxedEnvironment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        undefined=jinja2.StrictUndefined,
        extensions=["jinja2.ext.do"],
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=scaffold_text.literal,
    )
    environment.globals.update(
        call=scaffold_text.call,
        pattern=scaffold_text.pattern,
        most_layers=limits.LAYERS,
        newest_ort=json.dumps(str(NEWEST)),
    )
    environment.filters["unless"] = scaffold_text.unless
    return environment


def knows(config: Mapping[str, Any]) -> bool:
    """Whether the stdlib has a template for the config's `model_type`."""
    return config.get("model_type") in _model_types()


def _model_types() -> list[str]:
    return sorted(path.stem for path in _TEMPLATES.glob("*.jinja"))


def _template_name(data: Mapping[str, Any]) -> str:
    kind = data.get("model_type")
    if knows(data):
        return f"{kind}.jinja"
    problem = "is missing" if kind is None else f"is {quote(kind)}, for which there is no template"
    raise error(
        f"`model_type` {problem}",
        hint="write the spec by hand, or pass a `--template`; see docs/adding-a-model.md",
        notes=[f"there are templates for {', '.join(_model_types())}"],
    )


def _render_own(environment: jinja2.Environment, template: Path, config: Config) -> str:
    source = read_text(template, limits.SPEC_BYTES)
    try:
        return environment.from_string(source).render(config=config)
    except AttncError:
        raise
    except Exception as problem:  # a user's template can fail in any way that Python can
        frames = traceback.extract_tb(problem.__traceback__)
        own = [frame.lineno for frame in frames if frame.filename in ("<template>", "<unknown>")]
        line = f" at line {own[-1]}" if own else ""
        missing = "the stdlib has no template " * isinstance(problem, jinja2.TemplateNotFound)
        raise error(f"the template `{template}` failed{line}: {missing}{problem}") from None


def _judge(left: Mapping[str, Any], ignore: frozenset[str]) -> list[Diagnostic]:
    """Warnings for the keys that nothing read. Raises for those that may change the logits."""
    if absent := min(ignore - left.keys(), default=None):
        raise error(f"there is no key `{absent}` to ignore", hint=did_you_mean(absent, left))
    unknown = {name: value for name, value in left.items() if name not in ignore}
    risky = [n for n, value in unknown.items() if value is not None and _MATHEMATICAL.search(n)]
    raise_together(_unimplemented(name, left[name]) for name in risky[: limits.MISTAKES])
    if not unknown:
        return []
    names = ", ".join(f"`{name}`" for name in list(unknown)[: limits.MISTAKES])
    hint = "the spec's last lines list them; `attnc verify` compares the model with transformers"
    return [warning(f"left out unknown keys of config.json: {names}", hint=hint)]


def _unimplemented(name: str, value: object) -> AttncError:
    return error(
        f"`{name}` is {quote(value)}, and this family does not implement that key",
        hint=f"if it has no effect on the logits, pass `--ignore-key {shlex.quote(name)}`",
    )
