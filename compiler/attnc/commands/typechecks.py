"""Checks the arguments of a public function against its annotations, before any work is done."""

from __future__ import annotations

import functools
import inspect
import os
import reprlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, cast

import msgspec

from attnc import options as option_types
from attnc.diagnostics import error
from attnc.signals import unwinding

_Function = TypeVar("_Function", bound=Callable[..., Any])


def checked(function: _Function) -> _Function:
    """The function, refusing wrong types. NumPy's numbers and any iterable become Python's own."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def wrapper(*positional: Any, **named: Any) -> Any:
        bound = signature.bind(*positional, **named)
        for name, value in bound.arguments.items():
            parameter = signature.parameters[name]
            check = functools.partial(_argument, name, parameter.annotation, function.__globals__)
            if parameter.kind == parameter.VAR_POSITIONAL:
                bound.arguments[name] = [*map(check, value)]
            elif parameter.kind == parameter.VAR_KEYWORD:
                bound.arguments[name] = checked_options(value)
            elif value is None and parameter.default is not parameter.empty:
                bound.arguments[name] = parameter.default
            elif parameter.annotation is not parameter.empty:
                bound.arguments[name] = check(value)
        with unwinding():
            return function(*bound.args, **bound.kwargs)

    wrapper.__module__ = "attnc"  # where pickle finds it
    return cast(_Function, wrapper)


def checked_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """An unknown name is passed on, for the function itself to refuse."""
    hints, names = option_types.Options.__annotations__, vars(option_types)
    return {
        name: _argument(name, hints[name].__forward_arg__, names, value) if name in hints else value
        for name, value in options.items()
    }


def _argument(name: str, annotation: str, names: dict[str, Any], value: Any) -> Any:
    # msgspec takes no class of ours in a union, so a path goes through as text.
    hint = eval(annotation, names, {"StrPath": str})
    try:
        return msgspec.convert(_plain(value, "StrPath" in annotation), hint)
    except msgspec.ValidationError:
        advice = None
        if isinstance(value, str | os.PathLike) and annotation.startswith("Sequence"):
            advice = f"write `{name}=[{value!r}]`"
        elif isinstance(value, float) and annotation.startswith("str"):
            advice = 'as a number, 1.30 would be 1.3; write it in quotes, like "1.30"'
        wanted = annotation.replace("StrPath", "str | Path").removesuffix(" | None")
        raise error(f"`{name}` must be {wanted}, not {reprlib.repr(value)}", hint=advice) from None


def _plain(value: Any, paths: bool) -> Any:
    if paths and isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):  # NumPy's arrays and numbers
        return value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(item, paths) for key, item in value.items()}
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        return [_plain(item, paths) for item in value]
    return value
