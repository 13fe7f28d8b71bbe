"""The command line. Each command is a thin wrapper of a function in `attnc.commands`."""

from __future__ import annotations

import copy
import io
import os
import sys
from importlib import import_module
from typing import Annotated

import typer

from attnc._version import __version__
from attnc.cli.common import show
from attnc.diagnostics import AttncError, Diagnostic
from attnc.signals import unwinding

# Each is the function of that name in the module of that name.
_COMMANDS = [
    "init",
    "calibrate",
    "compile",
    "explain",
    "fmt",
    "run",
    "verify",
    "bench",
    "profile",
    "check",
    "lock",
    "bump",
    "probe",
]

app = typer.Typer(
    name="attnc",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _name in _COMMANDS:
    _command = getattr(import_module(f"attnc.cli.{_name}"), _name)
    app.command(_name, short_help=(_command.__doc__ or "").partition("\n")[0])(_command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"attnc {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None:
    """Compile a .kv spec to an ONNX decoder for the ONNX Runtime release you pin.

    Example: attnc run model.kv "Why is the sky blue?"
    """


def _only(arguments: list[str]) -> typer.Typer:
    """The application with just the command that is named, since typer is slow to build each."""
    named = [command for command in app.registered_commands if [command.name] == arguments[:1]]
    narrowed = copy.copy(app)
    narrowed.registered_commands = named or app.registered_commands
    return narrowed


def main(arguments: list[str] | None = None) -> None:
    """Run a command and exit: 0 done, 1 refused or failed a check, 2 wrong usage."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Windows gives a pipe or a file the local code page, in which most text has no spelling.
        local = sys.platform == "win32" and not os.environ.get("PYTHONIOENCODING")
        sys.stdout.reconfigure(encoding="utf-8" if local else None, errors="replace")
    try:
        with unwinding():
            _only(sys.argv[1:] if arguments is None else arguments)(arguments, prog_name="attnc")
    except AttncError as refusal:
        show(refusal.diagnostics)
        sys.exit(1)
    except OSError as failure:
        where = f": {failure.filename}" if failure.filename else ""
        show([Diagnostic(f"{failure.strerror or failure}{where}")])
        sys.exit(1)
    except Exception:
        show([Diagnostic("this is a bug in attnc, not in your input; please report what follows")])
        raise
