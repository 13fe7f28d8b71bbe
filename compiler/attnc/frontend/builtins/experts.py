"""The built-in that makes a mixture of experts."""

from __future__ import annotations

from attnc import limits
from attnc.diagnostics import error
from attnc.frontend.builtins.tensors import make, named_weight
from attnc.frontend.calls import Call, Library
from attnc.frontend.kinds import COUNT, FLAG, FUNCTION, TENSOR, TEXT, Given, list_of, optional
from attnc.frontend.trace import Trace
from attnc.frontend.values import Context, Value
from attnc.ir.experts import MXFP4_BLOCK, Experts, Stack
from attnc.ir.program import Program

LIBRARY = Library()


@LIBRARY.function(
    "x",
    "scores",
    "active",
    "width",
    "activate",
    weights=None,
    name="experts",
    gated=True,
    each=None,
    stacked=None,
    bias=False,
    transposed=False,
    interleaved=False,
    mxfp4=False,
    weigh_input=False,
)
def mix_experts(call: Call) -> Value:
    x, scores = call.get("x", TENSOR), call.get("scores", TENSOR)
    weights = call.get("weights", optional(TENSOR)) or scores
    count, active, width = scores.width, call.get("active", COUNT), call.get("width", COUNT)
    gated, mxfp4 = call.get("gated", FLAG), call.get("mxfp4", FLAG)
    if count > limits.EXPERTS:
        message = f"a layer may have at most {limits.EXPERTS:,} experts, not {count:,}"
        raise error(message, call.at("scores"), "`scores` has one element for each expert")
    call.evaluator.spend(count, call.span)  # the graph may get nodes for each
    if weights.width != count:
        message = f"`weights` has width {weights.width}, but `scores` has {count} experts"
        raise error(message, call.at("weights"), "give a weight for every expert, chosen or not")
    if active > count:
        raise error(f"`active` is {active}, but there are {count} experts", call.at("active"))
    if call.get("interleaved", FLAG) and not gated:
        raise error("only a gate and an up projection can be interleaved", call.at("interleaved"))
    if mxfp4 and (x.width % MXFP4_BLOCK or width % MXFP4_BLOCK):
        message = f"MXFP4's blocks of {MXFP4_BLOCK} do not divide the widths {x.width} and {width}"
        raise error(message, call.at("mxfp4"))

    *each_up, each_down = _names(call, "each", ("gate_proj",) * gated + ("up_proj", "down_proj"))
    all_up, all_down = _names(call, "stacked", ("gate_" * gated + "up_proj", "down_proj"))
    up, up_bias = _stacks(call, all_up, each_up, count, len(each_up) * width, x.width)
    down, down_bias = _stacks(call, all_down, [each_down], count, x.width, width)
    activate = _activation(call, ("gate",) * gated + ("up",), width)
    weighs_input = call.get("weigh_input", FLAG)
    op = Experts(active, up, activate, down, up_bias, down_bias, weighs_input, mxfp4)
    return make(call, op, x.width, x, scores, weights)


def _names(call: Call, parameter: str, usual: tuple[str, ...]) -> tuple[str, ...]:
    names = call.get(parameter, optional(list_of("a list of texts", TEXT)))
    if names is not None and (len(set(names) - {""}) != len(names) or len(names) != len(usual)):
        example = ", ".join(f'"{name}"' for name in usual)
        message = f"`{parameter}` needs {len(usual)} different names"
        raise error(message, call.at(parameter), f"the default is [{example}]")
    return names or usual


def _stacks(
    call: Call, name: str, each: list[str], count: int, outputs: int, inputs: int
) -> tuple[Stack, Stack | None]:
    """The matrices and their biases."""
    scope, transposed = Context(call.get("name", TEXT)), call.get("transposed", FLAG)
    interleaved = call.get("interleaved", FLAG) and len(each) == 2
    before = f"{call.evaluator.context.qualify(scope.prefix)}.".removeprefix(".")

    def stack(name: str, part: str, *shape: int) -> Stack:
        weight = named_weight(call, scope.qualify(name), count, *shape)
        apart = tuple((before, f".{projection}.{part}") for projection in each)
        return Stack(weight, apart, transposed and part == "weight", interleaved)

    matrix = stack(name, "weight", *((inputs, outputs) if transposed else (outputs, inputs)))
    bias = f"{name.removesuffix('weight')}bias" if name.endswith(".weight") else f"{name}_bias"
    return matrix, stack(bias, "bias", outputs) if call.get("bias", FLAG) else None


def _activation(call: Call, inputs: tuple[str, ...], width: int) -> Program:
    evaluator, span = call.evaluator, call.at("activate")
    wide = Context(evaluator.context.prefix, in_f32=True)
    with evaluator.tracing(Trace()) as trace, evaluator.inside(wide):
        arguments = [evaluator.input(name, width, span) for name in inputs]
        result = evaluator.apply(call.get("activate", FUNCTION), arguments, span)
    program = trace.program(Given(result, span), "`activate`")
    if any(t.op.weights or (t.op.mixes_rows and t.inputs) for t in program.tensors):
        raise error("`activate` cannot use weights, or other tokens", span)
    if program.result.width != width:
        raise error(f"`activate` gives width {program.result.width}, not {width}", span)
    return program
