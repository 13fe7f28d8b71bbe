from __future__ import annotations

import json
from typing import Annotated

import typer

from attnc.cli.common import find_spec, planning, show_progress
from attnc.options import Options


@planning
def verify(
    model: Annotated[
        str, typer.Argument(metavar="SPEC|DIR", help="A spec, or a model folder by any exporter.")
    ],
    options: Options,
    shrink: Annotated[
        bool, typer.Option("--shrink", help="Use a small random model of the same structure.")
    ] = False,
    spec: Annotated[
        str | None, typer.Option(metavar="FILE", help="A folder's spec, for the NumPy reference.")
    ] = None,
    reference: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="transformers or numpy. Default: the first that can."),
    ] = None,
    image_rule: Annotated[
        str | None,
        typer.Option(
            metavar="RULE",
            help="Where an image's tokens see each other in transformers: within-window, "
            "within-window-and-global, everywhere or causal. Default: by config.json.",
        ),
    ] = None,
    tolerance: Annotated[
        float | None,
        typer.Option(metavar="X", help="Your own bound on the error, or on the KL if quantised."),
    ] = None,
    text: Annotated[
        str | None, typer.Option(metavar="FILE", help="Measure the accuracy on this text.")
    ] = None,
    record: Annotated[
        bool, typer.Option("--record/--no-record", help="Put the accuracy in a folder's card.")
    ] = True,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Run the model in the real runtime and compare its logits with a reference.

    Example: attnc verify model.kv --shrink
    """
    from attnc.commands.verify import verify

    result = verify(
        find_spec(model),
        shrink=shrink,
        spec=find_spec(spec) if spec else None,
        reference=reference,
        image_rule=image_rule,
        tolerance=tolerance,
        text=text,
        record=record,
        progress=show_progress,
        **options,
    )
    print(json.dumps(result.as_data(), indent=2) if as_json else result)
    if not result.passed:
        raise typer.Exit(1)
