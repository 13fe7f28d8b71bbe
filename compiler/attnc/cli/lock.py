from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from attnc.cli.common import show


def lock(
    specs: Annotated[list[Path], typer.Argument(metavar="SPEC...", help=".kv files.")],
) -> None:
    """Write SPEC.lock: a diffable record of each target's plan and operator counts.

    Example: attnc lock model.kv
    """
    from attnc.commands.lock import lock

    for spec in specs:
        print(f"wrote {lock(spec, progress=lambda warning: show([warning]))}")
