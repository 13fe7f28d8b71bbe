from __future__ import annotations

import json
from typing import Annotated

import typer

from attnc.cli.common import check_usage, find_spec, planning, show_progress
from attnc.options import QUANTS, Options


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
    quant: Annotated[
        str | None,
        typer.Option(metavar="A,B", help=f"The spec's builds to compare: {', '.join(QUANTS)}."),
    ] = None,
    text: Annotated[
        str | None, typer.Option(metavar="FILE", help="Score every model on this text.")
    ] = None,
    positions: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Tokens to score. Default: up to 1024.")
    ] = None,
    lengths: Annotated[
        str | None,
        typer.Option(metavar="N,N", help="Prompt lengths. Default: 128,2048, or 512 when scoring."),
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
    together: Annotated[
        bool | None,
        typer.Option("--together/--in-turn", help="How to load the models. Default: by size."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Compare a spec's builds, or genai model folders: size, memory, speed and accuracy.

    Example: attnc bench model.kv --quant int4,int8 old-folder/ --text mine.txt
    """
    from attnc.commands.bench import bench

    quants = quant.split(",") if quant else []
    for each in quants:
        check_usage({"quant": each})
    result = bench(
        *map(find_spec, models),
        forms=forms.split(",") if forms else None,
        quants=quants,
        text=text,
        positions=positions,
        together=together,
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
