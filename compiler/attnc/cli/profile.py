from __future__ import annotations

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer


def profile(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A model folder, by any exporter.")],
    length: Annotated[
        str | None, typer.Option(metavar="N", help="Tokens in the prompt. Default: 128.")
    ] = None,
    tokens: Annotated[int, typer.Option(min=1, metavar="N", help="Decode steps after it.")] = 8,
    provider: Annotated[
        str | None, typer.Option(metavar="NAME", help="cpu or cuda. Default: the model's.")
    ] = None,
    threads: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Threads. Default: ORT's choice.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Run a model, and report the time by operator, cache copies, and the CUDA kernels that ran.

    Example: attnc profile out/model --length 2k
    """
    from attnc.commands.profile import profile

    result = profile(folder, length=length, tokens=tokens, provider=provider, threads=threads)
    print(json.dumps(asdict(result), indent=2) if as_json else result)
