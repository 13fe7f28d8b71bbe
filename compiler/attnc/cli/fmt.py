from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer


def fmt(
    paths: Annotated[list[Path], typer.Argument(help=".kv files, or folders to search for them.")],
    check: Annotated[
        bool, typer.Option("--check", help="Write nothing, and exit 1 if a file would change.")
    ] = False,
) -> None:
    """Put specs in the standard layout, keeping their comments and line breaks.

    Example: attnc fmt --check specs
    """
    from attnc.commands import fmt as command

    changed = command.fmt(*paths, check=check)
    for path in changed:
        print(f"{'would format' if check else 'formatted'} {path}")
    if check and changed:
        raise typer.Exit(1)
