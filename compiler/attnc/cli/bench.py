from __future__ import annotations

import json
from typing import Annotated

import typer

from attnc.cli.common import find_spec, planning, show_progress
from attnc.options import Options


@planning
def bench(
    models: Annotated[
        list[str],
        typer.Argument(metavar="SPEC|DIR...", help="A spec, any genai model folders, or both."),
    ],
    options: Options,
    forms: Annotated[
        str | None,
        typer.Option(metavar="A,B", help="The spec's forms to race. Default: all that it allows."),
    ] = None,
    lengths: Annotated[
        str | None, typer.Option(metavar="N,N", help="Prompt lengths. Default: 128,2048.")
    ] = None,
    batch: Annotated[int, typer.Option(min=1, metavar="N", help="Rows in the batch.")] = 1,
    threads: Annotated[int, typer.Option(min=1, metavar="N", help="Threads for each model.")] = 1,
    repeats: Annotated[int, typer.Option(min=1, metavar="N", help="Prefills at each length.")] = 3,
    tokens: Annotated[
        int, typer.Option(min=1, metavar="N", help="Timed decode steps after each prefill.")
    ] = 24,
    max_length: Annotated[
        str | None,
        typer.Option(metavar="N", help="Room in the caches. Default: the smallest capacity."),
    ] = None,
    memory: Annotated[
        str,
        typer.Option(
            metavar="STEP",
            help="Peak memory of the long step as a first prompt, as a second turn, or with an "
            "image in it: prompt, turn, image or none.",
        ),
    ] = "prompt",
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Race a spec's forms, or genai model folders: prefill, decode, memory and cache bytes.

    Example: attnc bench model.kv --forms gqa,auto --lengths 128,2k
    """
    from attnc.commands.bench import bench

    result = bench(
        *map(find_spec, models),
        forms=forms.split(",") if forms else None,
        lengths=lengths.split(",") if lengths else None,
        batch=batch,
        threads=threads,
        repeats=repeats,
        tokens=tokens,
        max_length=max_length,
        memory=memory,
        progress=show_progress,
        **options,
    )
    print(json.dumps(result.as_data(), indent=2) if as_json else result)
