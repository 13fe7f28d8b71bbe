"""A `config.json` as a value of the language: a record of functions."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from attnc import limits
from attnc.diagnostics import AttncError, error
from attnc.frontend.calls import Call
from attnc.frontend.families.config import UNSET, Config
from attnc.frontend.kinds import INDEX, NUMBER, TEXT, Given, kind, list_of, optional
from attnc.frontend.values import Builtin, Record, Value, describe

_PAIRS = list_of(
    'a record, or a list of ["word", meaning] pairs',
    kind("a pair", lambda v: isinstance(v, tuple) and len(v) == 2 and isinstance(v[0], str)),
)
_WORDS = list_of("a list of texts", TEXT)
_PATTERNS = list_of("a text or a list of texts", TEXT)


@dataclass(frozen=True)
class Absent:
    """A key that the file lacks. A parameter that receives it takes its own default."""

    refusal: AttncError


def config_value(config: Config, extra: Mapping[str, Builtin]) -> Record:
    """`extra` are members that every section has too."""
    members = dict(extra)

    def method(*required: str, **defaults: Value) -> Callable[[Callable[[Call], Any]], None]:
        def add(run: Callable[[Call], Any]) -> None:
            name = run.__name__
            members[name] = Builtin(name, (*required, *defaults), defaults, run)

        return add

    def key(call: Call) -> str:
        return call.get("key", TEXT)

    def fallbacks(call: Call) -> dict[str, Any]:
        found = {name: call.given[name].value for name in ("default", "null") if name in call.given}
        if found["default"] is UNSET:
            found["default"] = Absent(config.lacking(key(call)))
        return found

    def listed(call: Call, values: Any) -> Value:
        if not isinstance(values, list):
            return values
        call.evaluator.make_room(len(values), call.span)
        return tuple(values)

    @method("key", default=UNSET, null=UNSET, least=1, most=limits.COUNT - 1)
    def count(call: Call) -> Value:
        least, most = call.get("least", INDEX), call.get("most", INDEX)
        return config.count(key(call), least=least, most=most, **fallbacks(call))

    @method("key", default=UNSET, null=UNSET, least=None)
    def number(call: Call) -> Value:
        return config.number(
            key(call), least=call.get("least", optional(NUMBER)), **fallbacks(call)
        )

    @method("key", default=UNSET)
    def flag(call: Call) -> Value:
        return config.flag(key(call), **fallbacks(call))

    @method("key", default=UNSET)
    def numbers(call: Call) -> Value:
        return listed(call, config.numbers(key(call), **fallbacks(call)))

    @method("key", default=UNSET)
    def counts(call: Call) -> Value:
        return listed(call, config.counts(key(call), **fallbacks(call)))

    @method("key")
    def bounds(call: Call) -> Value:
        return listed(call, config.bounds(key(call)))

    @method("key", "meanings", default=UNSET, null=UNSET)
    def choice(call: Call) -> Value:
        return config.choice(key(call), _meanings(call), **fallbacks(call))

    @method("key", "meanings", length=None)
    def choices(call: Call) -> Value:
        length = call.get("length", optional(INDEX))
        return listed(call, config.choices(key(call), _meanings(call), length))

    @method("key")
    def has(call: Call) -> Value:
        return config.has(key(call))

    @method()
    def empty(call: Call) -> Value:
        return not config

    @method("key")
    def section(call: Call) -> Value:
        return config_value(config.section(key(call)), extra)

    @method("index")
    def numbered(call: Call) -> Value:
        return config_value(config.numbered(call.get("index", INDEX)), extra)

    @method()
    def top(call: Call) -> Value:
        return config_value(config.top(), extra)

    @method()
    def without_nulls(call: Call) -> Value:
        return config_value(config.without_nulls(), extra)

    @method("patterns")
    def skip(call: Call) -> None:
        value = call.given["patterns"].value
        config.skip(*((value,) if isinstance(value, str) else call.get("patterns", _PATTERNS)))

    @method("key", "value", "why")
    def expect(call: Call) -> None:
        config.expect(key(call), _json(call, call.given["value"]), call.get("why", TEXT))

    @method("key", "words")
    def allow(call: Call) -> None:
        config.choice(key(call), dict.fromkeys(call.get("words", _WORDS)), None)

    @method("key", "why")
    def refuse(call: Call) -> None:
        config.refuse(key(call), call.get("why", TEXT))

    @method("key", "why")
    def warn(call: Call) -> None:
        config.warn(key(call), call.get("why", TEXT))

    def defaults(call: Call) -> Value:
        values = {name: _json(call, given) for name, given in call.given.items()}
        return config_value(config.with_defaults(values), extra)

    return Record(members | {"defaults": Builtin("defaults", None, {}, defaults)})


def _meanings(call: Call) -> Mapping[str, Value]:
    meanings = call.given["meanings"].value
    return meanings.members if isinstance(meanings, Record) else dict(call.get("meanings", _PAIRS))


def _json(call: Call, given: Given) -> Any:
    value, span = given
    call.evaluator.spend(1, span)
    if isinstance(value, Record):
        return {name: _json(call, Given(item, span)) for name, item in value.members.items()}
    if isinstance(value, tuple):
        return [_json(call, Given(item, span)) for item in value]
    if value is None or isinstance(value, int | float | str):
        return value
    raise error(f"config.json cannot hold {describe(value)}", span)
