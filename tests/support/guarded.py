"""The smallest graph that depends on a release guard."""

from attnc.emission.graph import Builder
from attnc.emission.guard import guard
from attnc.emission.onnx_model import to_bytes


def guarded_model(capability, release, target):
    b = Builder("guarded")
    x = b("Abs", b.input("x", "i64", ("batch",)))
    total = b("Neg", guard(b, capability, release, x))
    b.output(total, "y", "i64", ("batch",))
    return to_bytes(b.finish(), target, {})
