from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from attnc.cli.common import find_spec, planning, show_progress
from attnc.options import Options
from attnc.textfiles import read_text


@planning
def calibrate(
    spec: Annotated[str, typer.Argument(help="A .kv file, or the name of a ready spec.")],
    options: Options,
    text: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE", help="Text like the model's own. Repeatable. Default: built in."
        ),
    ] = None,
    tokens: Annotated[int, typer.Option(metavar="N", min=1, help="The most tokens to run.")] = 8192,
    model: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Also compile into DIR, unless it holds a model."),
    ] = None,
) -> None:
    """Write SPEC.scales.json, which improves 4-bit weights and which an int8 cache needs.

    Example: attnc calibrate model.kv --text sample.txt
    """
    texts = [read_text(file) for file in text or ()]
    from attnc.commands.calibrate import calibrate

    path = calibrate(
        find_spec(spec), text=texts, tokens=tokens, model=model, progress=show_progress, **options
    )
    print(f"wrote {path}")
