from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from attnc.cli.common import show


def init(
    checkpoint: Annotated[
        str,
        typer.Argument(help="A model's or adapter's folder or hub id, or a ready spec."),
    ],
    out: Annotated[
        Path | None,
        typer.Option("--out", "-o", metavar="FILE", help="A new file. Default: <checkpoint>.kv."),
    ] = None,
    revision: Annotated[
        str | None, typer.Option(metavar="NAME", help="The hub id's branch, tag or commit.")
    ] = None,
    ignore_key: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY", help="Leave out a key of config.json. Repeatable."),
    ] = None,
    family: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A .kv file for your architecture.")
    ] = None,
    base: Annotated[
        str | None, typer.Option(metavar="DIR|ID", help="An adapter's base, if not its own.")
    ] = None,
) -> None:
    """Write a spec from a checkpoint's config.json, and print its path.

    Example: attnc init OWNER/NAME -o model.kv
    """
    from attnc.commands import init as command

    spec = command.init(
        checkpoint,
        out,
        revision=revision,
        family=family,
        base=base,
        ignore_keys=ignore_key or (),
        on_warning=lambda warning: show([warning]),
    )
    print(spec)
