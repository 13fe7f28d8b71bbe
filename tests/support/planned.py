"""Plans of small specs, for the tests of the lowering passes."""

from attnc.commands.plan import plan
from attnc.resources import SPECS
from tests.support.masked import write

CUDA = {"provider": "cuda", "dtype": "f16"}


def ready(name, **options):
    return plan(SPECS / f"{name}.kv", **options)


def masked(folder, mask="causal", fields="", **options):
    """Two layers of 4 heads over 2, with room for 1,024 tokens."""
    return plan(write(folder, mask, fields, "capacity = 1024"), **options)


def instructions(planned, kind):
    """The decoder's instructions whose operation, after any fusion, is of that class."""
    each = (planned.instructions[tensor] for tensor in planned.model.decoder.tensors)
    return [instruction for instruction in each if isinstance(instruction.op, kind)]
