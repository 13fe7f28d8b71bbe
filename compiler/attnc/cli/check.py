from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from attnc.cli.common import planning, show
from attnc.diagnostics import AttncError, Diagnostic
from attnc.options import Options


@planning
def check(
    specs: Annotated[
        list[Path],
        typer.Argument(
            metavar="SPEC...", help="Specs. A lock or an imported file stands for its specs."
        ),
    ],
    options: Options,
    locked: Annotated[
        bool, typer.Option("--locked", help="Also fail if SPEC.lock is missing or stale.")
    ] = False,
) -> None:
    """Plan every target of each spec, with no weights and no network.

    Example: attnc check --locked models/*.kv
    """
    if locked and set(options) - {"target"}:
        raise typer.BadParameter("it takes no override but --target", param_hint="--locked")
    from attnc.commands.lock import check
    from attnc.locking.importers import specs_behind

    failed = False
    for spec in dict.fromkeys(spec for given in specs for spec in specs_behind(given)):
        try:
            result = check(spec, locked=locked, **options)
        except AttncError as refusal:
            show(refusal.diagnostics)
            failed = True
            continue
        show(result.warnings)
        print(result, flush=True)
        if not result.ok:
            hint = f"if the difference is intended, run `attnc lock {spec}`"
            show([Diagnostic(f"the lock of {spec} is stale", hint=hint)])
            failed = True
    raise typer.Exit(int(failed))
