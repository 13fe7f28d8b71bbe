from __future__ import annotations

import json
from typing import Annotated

import typer

from attnc.cli.common import find_spec, planning, show
from attnc.options import Options


@planning
def explain(
    spec: Annotated[str, typer.Argument(help="A .kv file, or the name of a ready spec.")],
    options: Options,
    step: Annotated[
        str | None,
        typer.Option(metavar="N", help="Add the GPU memory that a step of N tokens needs."),
    ] = None,
    verbose: Annotated[
        bool, typer.Option("--verbose", help="Add each optimisation, and why other forms lost.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the plan as JSON.")] = False,
) -> None:
    """Show the plan: forms, kernels, memory, what will not work, and pictures of unusual masks.

    Example: attnc explain model.kv --target cuda --capacity 32k --step 8k
    """
    from attnc.commands.plan import explain

    explanation = explain(find_spec(spec), step=step, verbose=verbose, **options)
    show(explanation.warnings)
    print(json.dumps(explanation.data, indent=2) if as_json else explanation)
