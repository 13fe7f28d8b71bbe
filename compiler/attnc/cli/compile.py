from __future__ import annotations

from typing import Annotated

import typer

from attnc.cli.common import find_spec, planning, show
from attnc.options import Options


@planning
def compile(
    spec: Annotated[str, typer.Argument(help="A .kv file, or the name of a ready spec.")],
    options: Options,
    out: Annotated[
        str | None,
        typer.Option("--out", "-o", metavar="DIR", help="The model folder. Default: out/<spec>."),
    ] = None,
    no_weights: Annotated[
        bool, typer.Option("--no-weights", help="Write the graph and configs alone.")
    ] = False,
    all_targets: Annotated[
        bool, typer.Option("--all-targets", help="Build each target in a sub-folder.")
    ] = False,
    layout: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="genai (the default), or transformers.js."),
    ] = None,
) -> None:
    """Write the model folder, and print a summary of the plan.

    Example: attnc compile model.kv --quant int4 -o model-int4
    """
    if all_targets and "target" in options:
        raise typer.BadParameter("it cannot be combined with --target", param_hint="--all-targets")
    from attnc.commands import compile as command

    path = find_spec(spec)
    if all_targets:
        results = [
            *command.compile_all(
                path, out, no_weights=no_weights, layout=layout, **options
            ).values()
        ]
    else:
        results = [command.compile(path, out, no_weights=no_weights, layout=layout, **options)]
    show(dict.fromkeys(warning for result in results for warning in result.warnings))
    print(*results, sep="\n\n")
