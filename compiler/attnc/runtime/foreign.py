"""Another exporter's genai folder, described from its graph and its `genai_config.json`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from attnc import manifest
from attnc.backends.registry import BACKENDS, HOST
from attnc.diagnostics import error
from attnc.options import DType, Provider, Quant
from attnc.runtime.genai_session import CONFIG, read_config
from attnc.runtime.libraries import reporting

_DTYPES: Mapping[Any, DType] = {ir.DataType.FLOAT16: "f16", ir.DataType.BFLOAT16: "bf16"}
_GQA = "GroupQueryAttention"
_GQA_BIAS = 10  # the input's index
_INTEGER_PRODUCTS = ("MatMulInteger", "DynamicQuantizeMatMul", "MatMulIntegerToFloat")
_FOUR_BITS = (ir.DataType.INT4, ir.DataType.UINT4)


@dataclass(frozen=True)
class Foreign:
    """`uses` names the rows of the capability table that the graph relies on.

    A window may also hide in a mask. `shows_windows` says that the contract has them all.
    """

    contract: manifest.Contract
    tokens: manifest.Tokens
    uses: frozenset[str]
    shows_windows: bool


def read_foreign(folder: Path) -> Foreign:
    config = read_config(folder)
    decoder = config["model"]["decoder"]
    if not isinstance(decoder.get("filename"), str):
        raise error(
            f"{folder / CONFIG} names no `model.decoder.filename`",
            hint="attnc reads one decoder graph, and not a pipeline of them",
        )
    with reporting(f"cannot read the graph {folder / decoder['filename']}"):
        graph = ir.load(folder / decoder["filename"]).graph  # external weights stay on disk
    with reporting(f"{folder / CONFIG} does not describe the graph beside it"):
        return _described(config, graph)


def _described(config: Mapping[str, Any], graph: ir.Graph) -> Foreign:
    model, decoder = config["model"], config["model"]["decoder"]
    nodes = list(graph.all_nodes())
    attending = [node for node in nodes if node.op_type.endswith("Attention")]
    name = decoder.get("outputs", {}).get("logits", "logits")
    logits = {value.name: value for value in graph.outputs}[name]
    shared = config.get("search", {}).get("past_present_share_buffer") is True
    capacity = model["context_length"]
    states = [*_states(graph, decoder, shared, capacity)]
    # Logits are often cast to f32, so any 16-bit input or output says more.
    types = (value.dtype for value in (*graph.inputs, logits))
    dtype: DType = next((_DTYPES[each] for each in types if each in _DTYPES), "f32")
    windows = {node.attributes.get_int("local_window_size", -1) for node in attending}
    contract = manifest.Contract(
        provider=_provider(decoder),
        dtype=dtype,
        quant=_quant(nodes),
        io="genai",
        logits="last" if logits.shape is not None and logits.shape[1] == 1 else "all",
        capacity=capacity,
        vocab=model["vocab_size"],
        fixed_buffers=shared,
        windows=sorted(window for window in windows if 0 < window < capacity),
        block_tokens=[],
        prefix=0,
        media=None,
        scores=[],
        states=[{**state, "dtype": dtype} for state in states],
        session_options={},
        kernels=[],
        batch_turns=False,
        abilities={"rewind": True},
    )
    stop = np.atleast_1d(model.get("eos_token_id", [])).tolist()
    tokens = manifest.Tokens(
        bos=model.get("bos_token_id"), pad=model.get("pad_token_id", 0), stop=stop
    )
    uses = frozenset(name for node in attending for name in _capabilities(node))
    is_plain = all(node.op_type == _GQA and not _has(node, _GQA_BIAS) for node in attending)
    return Foreign(contract, tokens, uses, bool(attending) and is_plain)


def _provider(decoder: Mapping[str, Any]) -> Provider:
    """A provider that attnc does not know counts as the CPU."""
    options = decoder.get("session_options", {}).get("provider_options", [])
    names = {name.lower() for entry in options for name in entry}
    return next((provider for provider in BACKENDS if provider in names), HOST.provider)


def _states(
    graph: ir.Graph, decoder: Mapping[str, Any], shared: bool, capacity: int
) -> Iterator[manifest.StateEntry]:
    patterns = {
        "past_key_names": "past_key_values.%d.key",
        "past_value_names": "past_key_values.%d.value",
        "past_conv_names": "past_key_values.%d.conv_state",
        "past_recurrent_names": "past_key_values.%d.recurrent_state",
    }
    patterns |= {k: v for k, v in decoder.get("inputs", {}).items() if k.startswith("past_")}
    for key, pattern in patterns.items():
        is_cache = key in ("past_key_names", "past_value_names")
        if key == "past_names" or "%d" not in pattern:
            continue
        for value in graph.inputs:
            name = value.name or ""
            if found := re.fullmatch(re.escape(pattern).replace("%d", r"(\d+)"), name):
                usual = (decoder.get("num_key_value_heads"), capacity, decoder.get("head_size"))
                sizes = zip(list(value.shape or ())[1:], usual, strict=False)
                yield manifest.StateEntry(
                    name=name,
                    output="",
                    layer=int(found[1]),
                    shape=[own if isinstance(own, int) else other or 0 for own, other in sizes],
                    dtype="f32",
                    update="replace" if not is_cache else "scatter" if shared else "append",
                    rewindable=is_cache,
                    reach=None,
                )


def _quant(nodes: Sequence[ir.Node]) -> Quant:
    bits = set()
    for node in nodes:
        if node.op_type == "MatMulNBits":
            bits.add(node.attributes.get_int("bits", 4))
        elif node.op_type == "QMoE":
            bits.add(node.attributes.get_int("expert_weight_bits", 4))
        elif node.op_type in _INTEGER_PRODUCTS:
            bits.add(8)
        elif node.op_type == "DequantizeLinear" and (source := node.inputs[0]) is not None:
            bits.add(4 if source.dtype in _FOUR_BITS else 8)
    return "none" if not bits else "int8" if min(bits) >= 8 else "int4"


def _capabilities(node: ir.Node) -> Iterator[str]:
    if node.op_type == _GQA and node.attributes.get_int("local_window_size", -1) > 0:
        yield "gqa_window"
    if node.op_type == "Attention" and not node.domain:
        masked, has_lengths = _has(node, 3), _has(node, 6)
        causal = node.attributes.get_int("is_causal", 0)
        yield "attention_dtype"
        if has_lengths:
            yield from ["nonpad", "causal_nonpad"] if causal else ["nonpad"]
        if node.attributes.get_float("softcap", 0.0) and (masked or causal):
            yield "softcap_mask"


def _has(node: ir.Node, index: int) -> bool:
    return index < len(node.inputs) and node.inputs[index] is not None
