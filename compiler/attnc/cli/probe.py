from __future__ import annotations

import json
from dataclasses import asdict
from typing import Annotated

import typer

from attnc.options import PROVIDERS


def probe(
    conformance: Annotated[
        bool,
        typer.Option("--conformance", help="Run ONNX's own Attention and TensorScatter cases."),
    ] = False,
    skip_list: Annotated[
        bool,
        typer.Option(
            "--skip-list", help="Run nothing: print the cases that are expected to fail, and why."
        ),
    ] = False,
    provider: Annotated[str, typer.Option(metavar="NAME", help="cpu or cuda.")] = PROVIDERS[0],
    ort: Annotated[
        str | None,
        typer.Option(
            metavar="VERSION", help="The table's release to go by. Default: the installed one."
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Test the installed ONNX Runtime, and fail where it disagrees with the capability table.

    Example: attnc probe --conformance --skip-list --provider cuda --ort 1.28
    """
    from attnc.commands import probe as command

    if skip_list:
        skips = command.skip_list(provider=provider, ort=ort)
        lines = "\n".join(f"{name}  # {reason}" for name, reason in skips.items())
        print(json.dumps(skips, indent=2) if as_json else lines)
        return
    report = command.probe(provider=provider, ort=ort, conformance=conformance)
    print(json.dumps({"ok": report.ok, **asdict(report)}, indent=2) if as_json else report)
    raise typer.Exit(int(not report.ok))
