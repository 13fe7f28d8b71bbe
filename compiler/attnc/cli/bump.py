from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from attnc.cli.common import planning, show
from attnc.options import Options


@planning
def bump(
    spec: Annotated[Path, typer.Argument(help="A .kv file.")],
    ort: Annotated[str, typer.Option(metavar="VERSION", help="The ONNX Runtime to pin.")],
    options: Options,
    target: Annotated[
        str | None, typer.Option(metavar="NAME", help="The target to move. Default: all.")
    ] = None,
    write: Annotated[
        bool, typer.Option("--write", help="Edit the pin in the spec, and write its lock.")
    ] = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", help="Add the count of each operator that changes.")
    ] = False,
) -> None:
    """Show what a new ONNX Runtime pin changes: features, forms, kernels, nodes, workarounds.

    Example: attnc bump model.kv --ort 1.28 --target cuda --write
    """
    if write and options:
        raise typer.BadParameter("it takes no override but --target", param_hint="--write")
    from attnc.commands.lock import bump

    chosen: Options = {**options, "ort": ort, "target": target}
    result = bump(spec, write=write, verbose=verbose, **chosen)
    show(result.warnings)
    print(result)
