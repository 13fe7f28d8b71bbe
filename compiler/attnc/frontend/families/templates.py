"""A user's Jinja template for `attnc init`."""

from __future__ import annotations

import traceback
from pathlib import Path

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from attnc import limits, resources
from attnc.diagnostics import AttncError, error
from attnc.frontend.families import text
from attnc.frontend.families.config import Config
from attnc.frontend.families.reader import Reader
from attnc.textfiles import read_text


def render(template: Path, config: Config, reader: Reader) -> str:
    """`reader` lends the macros what `std.config` knows."""

    def rope_code(section: Config, positions: int) -> str:
        return reader.writer.expression("rope", reader.common("_rope_within", section, positions))

    environment = ImmutableSandboxedEnvironment(
        loader=jinja2.FileSystemLoader(resources.STDLIB / "init"),
        undefined=jinja2.StrictUndefined,
        extensions=["jinja2.ext.do"],
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=text.literal,
    )
    environment.globals.update(
        call=text.call,
        pattern=text.pattern,
        rope_code=rope_code,
        target_block=text.TARGET,
    )
    environment.filters["unless"] = text.unless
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
