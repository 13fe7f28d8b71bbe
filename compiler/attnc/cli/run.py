from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated

import typer

from attnc.cli.common import find_spec, planning, show
from attnc.diagnostics import AttncError
from attnc.options import Options


@planning
def run(
    model: Annotated[
        str, typer.Argument(metavar="SPEC|DIR", help="A .kv file, a ready spec or a model folder.")
    ],
    options: Options,
    prompt: Annotated[
        str | None,
        typer.Argument(help="One user turn, or text to complete. Leave it out to chat."),
    ] = None,
    max_tokens: Annotated[
        int, typer.Option(min=1, metavar="N", help="The most tokens in a reply.")
    ] = 512,
    images: Annotated[
        list[Path] | None, typer.Option("--image", metavar="FILE", help="An image. Repeatable.")
    ] = None,
    audio: Annotated[list[Path] | None, typer.Option(metavar="FILE", help="One clip.")] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system prompt.")] = None,
    sample: Annotated[
        bool, typer.Option("--sample", help="Sample, with the checkpoint's own settings.")
    ] = False,
    temperature: Annotated[
        float | None, typer.Option(min=0, metavar="X", help="Sample at this temperature.")
    ] = None,
    top_k: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Sample from the N likeliest tokens.")
    ] = None,
    top_p: Annotated[
        float | None,
        typer.Option(min=0, max=1, metavar="X", help="Sample from this much of the probability."),
    ] = None,
    repetition_penalty: Annotated[
        float | None, typer.Option(min=0, metavar="X", help="Above 1, used tokens grow rarer.")
    ] = None,
    seed: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Make sampling repeatable.")
    ] = None,
    speculate: Annotated[
        bool, typer.Option("--speculate", help="Use n-gram speculation: faster when it quotes.")
    ] = False,
) -> None:
    """Compile if needed, then stream a reply through onnxruntime-genai. It is greedy by default.

    Example: attnc run model.kv "Why is the sky blue?"
    """
    if audio and len(audio) > 1:
        raise typer.BadParameter("onnxruntime-genai takes only one clip", param_hint="--audio")
    from attnc.commands.run import Chat

    chat = Chat(
        find_spec(model),
        system=system,
        sample=sample,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
        speculate=speculate,
        progress=lambda diagnostic: show([diagnostic]),
        **options,
    )
    is_typed = prompt is None and sys.stdin.isatty()
    for turn in _lines(is_typed) if prompt is None else [prompt]:
        try:
            clip = audio[0] if audio else None
            _print(chat.send(turn, max_tokens=max_tokens, images=images or (), audio=clip))
            images = audio = None
        except AttncError as refusal:
            if not is_typed:
                raise
            show(refusal.diagnostics)


def _lines(is_typed: bool) -> Iterator[str]:
    if is_typed:
        print("Each line is a turn. Ctrl-D ends the chat, or Ctrl-Z on Windows.", file=sys.stderr)
    while True:
        try:
            line = input("> " if is_typed else "")
        except EOFError:
            return
        if line.strip():
            yield line.lstrip("\ufeff").removesuffix("\r")


def _print(pieces: Iterable[str]) -> None:
    for piece in pieces:
        print(piece, end="", flush=True)
    print()
