from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from attnc.cli.common import find_spec, planning, show
from attnc.options import Options


@planning
def run(
    model: Annotated[
        str, typer.Argument(metavar="SPEC|DIR", help="A .kv file, a ready spec or a model folder.")
    ],
    prompt: Annotated[str, typer.Argument(help="One user turn, or text to complete.")],
    options: Options,
    max_tokens: Annotated[
        int, typer.Option(min=1, metavar="N", help="The most tokens in the reply.")
    ] = 512,
    images: Annotated[
        list[Path] | None, typer.Option("--image", metavar="FILE", help="An image. Repeatable.")
    ] = None,
    audio: Annotated[list[Path] | None, typer.Option(metavar="FILE", help="One clip.")] = None,
) -> None:
    """Compile if needed, then stream a greedy reply through onnxruntime-genai.

    Example: attnc run model.kv "Why is the sky blue?"
    """
    if audio and len(audio) > 1:
        raise typer.BadParameter("onnxruntime-genai takes only one clip", param_hint="--audio")
    from attnc.commands.run import run

    pieces = run(
        find_spec(model),
        prompt,
        max_tokens=max_tokens,
        images=images or (),
        audio=audio[0] if audio else None,
        progress=lambda diagnostic: show([diagnostic]),
        **options,
    )
    for piece in pieces:
        print(piece, end="", flush=True)
    print()
