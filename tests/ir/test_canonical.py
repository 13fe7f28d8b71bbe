"""A digest survives the changes that the compiler's own classes go through."""

import dataclasses
import importlib
import pkgutil

import pytest

import attnc.ir
from attnc.ir import canonical
from attnc.ir.attention import Group, Layer
from attnc.ir.model import Model
from attnc.ir.program import Norm, Op, Slice, Tensor
from attnc.locking import digests
from attnc.syntax import tree


def rebuilt(value, change, known):
    """A copy of the IR in which `change` has been applied to each dataclass."""
    if isinstance(value, tuple):
        return tuple(rebuilt(item, change, known) for item in value)
    if type(value) not in canonical._KINDS:
        return value
    if id(value) not in known:
        parts = [
            rebuilt(getattr(value, f.name), change, known)
            for f in dataclasses.fields(value)
            if f.init
        ]
        known[id(value)] = change(type(value), parts)
    return known[id(value)]


def dataclasses_below(base):
    for kind in base.__subclasses__():
        yield from [kind] if dataclasses.is_dataclass(kind) else []
        yield from dataclasses_below(kind)


@pytest.fixture
def model(handmade):
    handmade.edit('linear(h, "k", 16)', 'slice(linear(h, "k", 32), 16, 16)')
    return handmade.model()


@pytest.mark.parametrize("kind", [Group, Norm, Layer, Slice, Model, Tensor])
def test_a_new_field_counts_only_once_it_is_used(model, monkeypatch, kind):
    before = canonical.mathematics(model)
    fields = [
        ("novelty", int, 0),
        ("label", object, dataclasses.field(default=None, compare=False)),
    ]
    later = dataclasses.make_dataclass("Later", fields, bases=(kind,), frozen=True, eq=False)
    monkeypatch.setitem(canonical._KINDS, later, canonical._KINDS[kind])

    def digest(**added):
        def change(old, parts):
            return later(*parts, **added) if old is kind else old(*parts)

        return canonical.mathematics(rebuilt(model, change, {}))

    assert before == digest() == digest(label=print)
    assert len({before, digest(novelty=1), digest(novelty=2)}) == 3


def test_renaming_a_class_and_its_fields_changes_nothing(model, monkeypatch):
    before = canonical.mathematics(model)
    fields = [(f"{f.name}_renamed", object) for f in dataclasses.fields(Norm)]
    defaults = [f.default for f in dataclasses.fields(Norm)]
    fields = [(*f, dataclasses.field(default=d)) for f, d in zip(fields, defaults, strict=True)]
    renamed = dataclasses.make_dataclass("Normalisation", fields)
    monkeypatch.setitem(canonical._KINDS, renamed, canonical._KINDS[Norm])
    after = rebuilt(model, lambda kind, parts: (renamed if kind is Norm else kind)(*parts), {})
    assert canonical.mathematics(after) == before


def test_a_new_class_is_known_by_the_name_that_it_states():
    def digest(name, field, **namespace):
        kind = dataclasses.make_dataclass(name, [(field, int)], namespace=namespace)
        return canonical.Digester({})(kind(3))

    first = digest("Conv", "width", digest_name="convolution")
    assert digest("Convolution", "taps", digest_name="convolution") == first
    assert digest("Conv", "width", digest_name="pooling") != first
    with pytest.raises(TypeError, match="Conv has no canonical form"):
        digest("Conv", "width")


@pytest.mark.parametrize("base, kinds", [(Op, canonical._KINDS), (tree.Node, digests._KINDS)])
def test_every_operation_and_node_has_a_name_of_its_own(base, kinds):
    for module in pkgutil.iter_modules(attnc.ir.__path__, "attnc.ir."):
        importlib.import_module(module.name)
    packages = ("attnc.ir.", "attnc.syntax.")
    own = [kind for kind in dataclasses_below(base) if kind.__module__.startswith(packages)]
    names = [kinds[k].split()[0] if k in kinds else vars(k).get("digest_name") for k in own]
    assert None not in names and len(set(names)) == len(names), dict(zip(own, names, strict=True))
