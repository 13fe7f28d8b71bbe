"""Checks the arguments of a public function against its annotations, before any work is done."""

from __future__ import annotations

import functools
import inspect
import numbers
import os
import reprlib
from collections.abc import Callable, Collection, Iterable, Mapping
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

from attnc.diagnostics import error
from attnc.options import Options

_NAMES = {
    int: "a whole number",
    float: "a number",
    str: "a text",
    bool: "True or False",
    os.PathLike: "a path",
    Callable: "a function",
    Mapping: "a dictionary",
}
_Function = TypeVar("_Function", bound=Callable[..., Any])


class _WrongTypeError(Exception):
    pass


def checked(function: _Function) -> _Function:
    """The function, refusing wrong types. NumPy's numbers and any iterable become Python's own."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def wrapper(*positional: Any, **named: Any) -> Any:
        hints, bound = get_type_hints(function), signature.bind(*positional, **named)
        for name, value in bound.arguments.items():
            kind = signature.parameters[name].kind
            if kind == inspect.Parameter.VAR_POSITIONAL:
                bound.arguments[name] = [_argument(name, item, hints[name]) for item in value]
            elif kind == inspect.Parameter.VAR_KEYWORD:
                bound.arguments[name] = checked_options(value)
            else:
                bound.arguments[name] = _argument(name, value, hints.get(name, Any))
        return function(*bound.args, **bound.kwargs)

    wrapper.__module__ = "attnc"  # where pickle finds it
    return cast(_Function, wrapper)


def checked_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """An unknown name is passed on, for the function itself to refuse."""
    hints = get_type_hints(Options)
    return {name: _argument(name, value, hints.get(name, Any)) for name, value in options.items()}


def _argument(name: str, value: Any, hint: Any) -> Any:
    try:
        return [] if value is None and _is_list(get_origin(hint)) else _converted(value, hint)
    except _WrongTypeError:
        wanted, advice = _described(hint), None
        if isinstance(value, str | os.PathLike) and wanted.startswith("a list"):
            advice = f"write `{name}=[{value!r}]`"
        elif isinstance(value, float) and wanted == _NAMES[str]:
            advice = 'as a number, 1.30 would be 1.3; write it in quotes, like "1.30"'
        raise error(f"`{name}` must be {wanted}, not {reprlib.repr(value)}", hint=advice) from None


def _converted(value: Any, hint: Any) -> Any:
    kind, parts = get_origin(hint) or hint, get_args(hint)
    if kind in (Union, UnionType):
        for part in parts:
            try:
                return _converted(value, part)
            except _WrongTypeError:
                continue
    elif kind is Literal:  # the function's own message lists the choices
        return _converted(value, type(parts[0]))
    elif kind is bool:
        if value is None or (isinstance(value, numbers.Integral) or _is_flag(value)):
            return value if value is None else bool(value)
    elif kind in (int, float):
        number = numbers.Integral if kind is int else numbers.Real
        if isinstance(value, number) and not isinstance(value, bool):
            return int(value) if isinstance(value, numbers.Integral) else float(value)
    elif kind is Mapping:
        if isinstance(value, Mapping):
            return {_converted(k, parts[0]): _converted(v, parts[1]) for k, v in value.items()}
    elif _is_list(kind):
        if isinstance(value, Iterable) and not isinstance(value, str | bytes):
            return [_converted(item, parts[0]) for item in value]
    elif kind is Any or isinstance(value, kind):
        return value
    raise _WrongTypeError


def _is_flag(value: Any) -> bool:
    return getattr(value, "dtype", None) == "bool" and not isinstance(value, Collection)


def _is_list(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Iterable) and kind not in (str, Mapping)


def _described(hint: Any) -> str:
    kind, parts = get_origin(hint) or hint, get_args(hint)
    if kind in (Union, UnionType):
        names = [_described(part) for part in parts if part is not NoneType]
        path = _NAMES[os.PathLike]
        return " or ".join(n for n in names if n != _NAMES[str] or path not in names)
    if kind is Literal:
        return _described(type(parts[0]))
    if _is_list(kind):
        return f"a list, each item {_described(parts[0])}"
    if kind is Mapping:
        return f"{_NAMES[kind]}, each value {_described(parts[1])}"
    return _NAMES.get(kind) or f"a {kind.__name__}"
