"""What the commands share: the override flags, finding a spec, and showing diagnostics."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, get_type_hints

import typer

from attnc.diagnostics import AttncError, Diagnostic, did_you_mean, error
from attnc.options import CHOICES, NEEDS, choose, token_count
from attnc.resources import SPECS

_COLOURS = {"error": "red", "warning": "yellow", "note": "cyan"}

# name: (flag, type, metavar, help)
_OVERRIDES: dict[str, tuple[str, Any, str, str]] = {
    "target": ("--target", str, "NAME", "The spec's target to use. Default: the first."),
    "form": ("--form", str, "FORM", "auto, internal, external, maskless or gqa."),
    "ort": ("--ort", str, "VERSION", "The oldest ONNX Runtime that will run the model."),
    "genai": ("--genai", str, "VERSION", "The oldest onnxruntime-genai that will drive it."),
    "opset": ("--opset", int, "N", "The ONNX opset."),
    "provider": ("--provider", str, "NAME", "cpu or cuda."),
    "dtype": ("--dtype", str, "TYPE", "f32, f16 or bf16."),
    "quant": ("--quant", str, "TYPE", "int8, int8_fast, int4, int4_small or none."),
    "contrib": ("--contrib/--no-contrib", bool, "", "ORT's own kernels. Default: if quantised."),
    "text_only": ("--text-only/--with-media", bool, "", "Leave out the image and audio encoders."),
    "cache_dtype": ("--cache-dtype", str, "TYPE", "int8, or the dtype. int8 needs `calibrate`."),
    "scales": ("--scales", str, "FILE", "What `calibrate` wrote. Default: SPEC.scales.json."),
    "capacity": ("--capacity", str, "N", "The most tokens in a sequence, such as 8192 or 8k."),
    "logits": ("--logits", str, "ROWS", "last (the default) or all."),
    "io": ("--io", str, "KIND", "genai (the default), or explicit write indices and positions."),
    "features": ("--feature", list[str], "NAME=on|off", "Force a feature. Repeatable."),
    "weights": ("--weights", str, "DIR|ID", "The checkpoint's folder or hub id."),
    "adapter": ("--adapter", str, "DIR|ID", "A PEFT LoRA to merge into the weights."),
    "switchable_adapters": (
        "--switchable-adapter",
        list[str],
        "[NAME=]DIR|ID",
        "A LoRA to switch on at run time. Repeatable.",
    ),
    "without": ("--without", list[str], "NAME", "Switch an optimisation off, to debug."),
    "needs": ("--need", list[str], "NAME", f"One of {', '.join(NEEDS)}. Repeatable."),
}


def planning(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the override flags, which reach it as its `options: Options` parameter.

    A flag whose name the command uses for a parameter of its own is left to the command.
    """
    hints = get_type_hints(command, include_extras=True)
    own = {
        name: parameter.replace(annotation=hints[name], kind=parameter.KEYWORD_ONLY)
        for name, parameter in inspect.signature(command).parameters.items()
        if name != "options"
    }
    added = {name: _parameter(name, *flag) for name, flag in _OVERRIDES.items() if name not in own}

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        options = {
            name: value for name in added if (value := arguments.pop(name)) not in (None, [])
        }
        check_usage(options)
        if "features" in options:
            options["features"] = dict(map(_feature, options["features"]))
        if "switchable_adapters" in options:
            options["switchable_adapters"] = _adapters(options["switchable_adapters"])
        command(**arguments, options=options)

    parameters = {**own, **added}
    wrapper.__signature__ = inspect.Signature(list(parameters.values()))  # type: ignore[attr-defined]
    wrapper.__annotations__ = {name: p.annotation for name, p in parameters.items()}
    return wrapper


def find_spec(given: str) -> Path:
    """The path itself, or the ready spec of that name if a bare name is not in this folder."""
    path = Path(given)
    if os.path.lexists(path) or given != path.name or path.suffix != ".kv":
        return path
    ready = sorted(spec.name for spec in SPECS.glob("*.kv"))
    if path.name not in ready:
        hint = did_you_mean(path.name, ready) or f"the ready specs are {', '.join(ready)}"
        raise error(f"there is no {path} in this folder, and no ready spec of that name", hint=hint)
    show([Diagnostic(f"no {path} in this folder: using attnc's ready spec", level="note")])
    return SPECS / path.name


def show(diagnostics: Iterable[Diagnostic]) -> None:
    """Print to standard error, in colour on a terminal unless NO_COLOR is set."""
    colour = sys.stderr.isatty() and not os.environ.get("NO_COLOR")
    for diagnostic in diagnostics:
        level, rest = str(diagnostic).split(":", 1)
        label = typer.style(level, fg=_COLOURS[level], bold=True) if colour else level
        print(f"{label}:{rest}", file=sys.stderr, end="\n\n" if diagnostic.span else "\n")


def show_progress(diagnostic: Diagnostic) -> None:
    """Show a long command's warnings, and on a terminal its notes of progress too."""
    if diagnostic.level != "note" or sys.stderr.isatty():
        show([diagnostic])


def _parameter(name: str, flag: str, kind: Any, metavar: str, text: str) -> inspect.Parameter:
    option = typer.Option(flag, metavar=metavar or None, help=text, show_default=False)
    annotation = Annotated[kind | None, option]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def check_usage(options: Mapping[str, Any]) -> None:
    """A value that no spec could take is wrong usage, not a refusal."""
    for name, value in options.items():
        try:
            if name in CHOICES:
                choose(name, value, CHOICES[name])
            elif name == "capacity":
                token_count(name, value)
        except AttncError as mistake:
            found = mistake.diagnostics[0]
            message = f"{found.message}; {found.hint}"
            raise typer.BadParameter(message, param_hint=f"--{name.replace('_', '-')}") from None


def _adapters(texts: Iterable[str]) -> dict[str, str]:
    """Without a name, an adapter takes that of its folder or repository."""
    named: dict[str, str] = {}
    for text in texts:
        name, equals, place = text.partition("=")
        if not equals or os.path.isdir(text):  # noqa: PTH112 (Path's raises on a long name)
            name, place = Path(os.path.abspath(text)).name, text  # noqa: PTH100 (keeps a link's name)
        if name in named:
            message = f"two are named {name}; write NAME={place}"
            raise typer.BadParameter(message, param_hint="--switchable-adapter")
        named[name] = place
    return named


def _feature(text: str) -> tuple[str, bool]:
    name, _, value = text.partition("=")
    states = {"on": True, "true": True, "off": False, "false": False}
    if value.strip().lower() not in states:
        raise typer.BadParameter(f"write {name}=on or {name}=off", param_hint="--feature")
    return name.strip(), states[value.strip().lower()]
