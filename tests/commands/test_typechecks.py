import inspect
import pickle
from pathlib import Path

import numpy as np
import pytest

import attnc

FUNCTIONS = [name for name in attnc.__all__ if inspect.isfunction(getattr(attnc, name))]


class Junk:
    def __repr__(self):
        return "junk"


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_argument_of_every_function_is_checked(name):
    function = getattr(attnc, name)
    parameters = inspect.signature(function).parameters.values()
    required = {p.name: "absent" for p in parameters if p.kind < p.VAR_POSITIONAL}
    required = {p.name: "absent" for p in parameters if p.name in required and p.default is p.empty}
    for parameter in parameters:
        variadic = parameter.kind == parameter.VAR_KEYWORD
        for keyword in attnc.Options.__annotations__ if variadic else [parameter.name]:
            with pytest.raises(attnc.AttncError, match=f"`{keyword}` must be .*, not junk"):
                if parameter.kind == parameter.VAR_POSITIONAL:
                    function(Junk())
                else:
                    function(**required | {keyword: Junk()})
    assert pickle.loads(pickle.dumps(function)) is function


def test_messages(handmade, snapshot):
    lines = []
    for function, wrong in [
        (attnc.bench, {"batch": 2.0}),
        (attnc.bench, {"batch": True}),
        (attnc.bench, {"lengths": 128}),
        (attnc.Chat, {"top_k": 2.5}),
        (attnc.explain, {"features": ["a"]}),
        (attnc.explain, {"features": {"a": "off"}}),
        (attnc.explain, {"without": "ring"}),
        (attnc.explain, {"ort": 1.30}),
        (attnc.explain, {"opset": "24"}),
        (attnc.compile, {"no_weights": "no"}),
        (attnc.compile, {"out": b"out"}),
        (attnc.verify, {"tolerance": "1e-3"}),
    ]:
        with pytest.raises(attnc.AttncError) as raised:
            function(handmade.spec, **wrong)
        lines.append(str(raised.value))
    snapshot("\n".join(lines))


def test_numpy_values_and_other_iterables_are_taken(handmade):
    handmade.edit("kv 1", "kv 1\nfeature fast = true")
    usual = {"capacity": 32, "opset": 24, "features": {"fast": False}, "without": ["ring"]}
    other = {"capacity": np.int64(32), "opset": np.int32(24), "features": {"fast": np.False_}}
    folder = attnc.compile(handmade.spec, handmade.out, **usual).folder
    again = attnc.compile(str(handmade.spec), Path(folder), without=iter({"ring"}), **other)
    assert again.written == ()


def test_a_misspelt_keyword_is_still_a_type_error(handmade):
    with pytest.raises(TypeError, match="from"):
        attnc.explain(handmade.spec, **{"from": "internal"})
