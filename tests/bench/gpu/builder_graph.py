"""The f16 CUDA graphs that genai 0.18's model builder exports, made without it and without torch.

They have no weights. A test holds them against the builder's own, node for node.
"""

import json
import math

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

F16, F32, I64 = TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.INT64
_CONTRIB = ("GroupQueryAttention", "RotaryEmbedding", "SkipSimplifiedLayerNormalization")
_EPSILON = 1e-6

_LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
}
_GEMMA = {
    "architectures": ["Gemma4UnifiedForConditionalGeneration"],
    "model_type": "gemma4_unified",
    "text_config": {
        "architectures": ["Gemma4UnifiedForCausalLM"],
        "model_type": "gemma4_unified_text",
        "vocab_size": 262144,
        "hidden_size": 3840,
        "intermediate_size": 15360,
        "num_hidden_layers": 48,
        "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 8,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 256,
        "num_global_key_value_heads": 1,
        "global_head_dim": 512,
        "attention_k_eq_v": True,
        "sliding_window": 1024,
        "final_logit_softcapping": 30.0,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": True,
    },
}
_CONFIGS = {"llama3.2": _LLAMA, "gemma4": _GEMMA}

NAMES = tuple(_CONFIGS)


def config_of(name, layers=None):
    """The `config.json` of a ready spec's model, with fewer `layers` if they are given."""
    config = json.loads(json.dumps(_CONFIGS[name]))
    text = config.get("text_config", config)
    text["num_hidden_layers"] = layers or text["num_hidden_layers"]
    if "layer_types" in text:
        del text["layer_types"][text["num_hidden_layers"] :]
    return config


def write(name, folder, *, layers=None, capture=False):
    """Writes `model.onnx`, and as much of `genai_config.json` as says how to run it."""
    config = config_of(name, layers)
    config = config.get("text_config", config)
    graph = _Graph(config)
    (_gemma if "layer_types" in config else _llama)(graph, config)
    folder.mkdir(parents=True)
    onnx.save(graph.model(), folder / "model.onnx")
    provider = {"cuda": {"enable_cuda_graph": str(int(capture))}}
    decoder = {"head_size": config["head_dim"], "session_options": {"provider_options": [provider]}}
    if windowed := [i for i, kind in enumerate(config.get("layer_types", ())) if "sliding" in kind]:
        decoder["sliding_window"] = {"window_size": config["sliding_window"], "layers": windowed}
    settings = {"model": {"decoder": decoder}, "search": {"past_present_share_buffer": True}}
    (folder / "genai_config.json").write_text(json.dumps(settings))
    return folder


def _llama(g, config):
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    kv_heads, width = config["num_key_value_heads"], config["head_dim"]
    angles, residual, added = g.angles(width), g.embedded(), None
    for layer in range(config["num_hidden_layers"]):
        if added:
            x, residual = g.skip_norm(residual, added, F16)
        else:
            x = g.norm(residual, hidden, F16)
        packed = g.product(x, hidden, (heads + 2 * kv_heads) * width)
        x = g.attend(layer, [packed, "", ""], kv_heads, "kv_cache_dim", angles, scale=width**-0.5)
        x, residual = g.skip_norm(residual, g.product(x, heads * width, hidden), F16)
        added = g.mlp(x, lambda gate: g("Mul", gate, g("Sigmoid", gate)))
    g.finish(g.head(g.skip_norm(residual, added, F16, gives_sum=False)[0]))


def _gemma(g, config):
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    local = config["num_key_value_heads"], config["head_dim"], config["sliding_window"]
    whole = config["num_global_key_value_heads"], config["global_head_dim"], None
    angles = {width: g.angles(width) for _, width, _ in (local, whole)}
    positions = g.input("position_ids", I64, ["batch_size", "sequence_length"])

    def narrow(x):
        return g("Cast", x, to=F16)

    def wide_norm(x, width):
        return g.norm(g("Cast", x, to=F32), width, F32)

    def by_head(x, count, width, normalise):
        x = normalise(g("Reshape", x, g.constant([0, -1, width])))
        return g("Reshape", x, g.constant([0, -1, count * width]))

    def turned(x, count, width):
        x = by_head(x, count, width, lambda x: narrow(wide_norm(x, width)))
        attributes = {"interleaved": 0, "num_heads": 0, "rotary_embedding_dim": 0}
        return g("RotaryEmbedding", x, positions, *angles[width], **attributes)

    def attention(layer, x, kv_heads, width, window):
        widths = [heads * width, kv_heads * width, kv_heads * width]
        packed = g.product(x, hidden, sum(widths))
        q, k, v = g("Split", packed, g.constant(widths), outputs=g.names(3), axis=-1)
        v = by_head(v, kv_heads, width, lambda x: g.norm(x, width, F16))
        operands = [turned(q, heads, width), turned(k, kv_heads, width), v]
        x = g.attend(layer, operands, kv_heads, width, None, window, scale=1.0)
        return g.product(x, heads * width, hidden)

    scaled = g("Mul", g.embedded(), g.constant(math.sqrt(hidden), np.float16))
    residual, added = g("Cast", scaled, to=F32), None
    for layer, kind in enumerate(config["layer_types"]):
        if added:
            x, residual = g.skip_norm(residual, added, F32)
        else:
            x = g.norm(residual, hidden, F32)
        x = attention(layer, narrow(x), *(local if "sliding" in kind else whole))
        x, residual = g.skip_norm(residual, wide_norm(x, hidden), F32)
        x = wide_norm(g.mlp(narrow(x), lambda gate: g("Gelu", gate, approximate="tanh")), hidden)
        added, residual = (g("Mul", each, g.constant(1.0, np.float32)) for each in (x, residual))
    logits = g.head(narrow(g.skip_norm(residual, added, F32, gives_sum=False)[0]))
    cap = g.constant(config["final_logit_softcapping"], np.float16)
    g.finish(g("Mul", g("Tanh", g("Div", logits, cap)), cap))


class _Graph:
    """`g("Add", x, y)` appends a node, and gives the name of its result."""

    def __init__(self, config):
        self._config, self._count, self._constants = config, 0, {}
        self._nodes, self._weights, self._inputs, self._outputs = [], [], [], []
        self._ids = self.input("input_ids", I64, ["batch_size", "sequence_length"])
        mask = self.input("attention_mask", I64, ["batch_size", "total_sequence_length"])
        one = self.constant([1])
        last = self("Sub", self("ReduceSum", mask, one, keepdims=0), one)
        total = self("Gather", self("Shape", mask), self.constant(1), axis=0)
        self._lengths = [self("Cast", length, to=TensorProto.INT32) for length in (last, total)]
        self._table = self.weight(F16, config["hidden_size"], config["vocab_size"])

    def __call__(self, op, *inputs, outputs=None, **attributes):
        names, domain = outputs or self.names(1), "com.microsoft" * (op in _CONTRIB)
        self._nodes.append(
            helper.make_node(op, inputs, names, names[0], None, domain, **attributes)
        )
        return outputs or names[0]

    def names(self, count):
        self._count += count
        return [f"t{self._count - index}" for index in range(count)]

    def input(self, name, element, shape):
        self._inputs.append(helper.make_tensor_value_info(name, element, shape))
        return name

    def constant(self, value, dtype=np.int64):
        if (key := (repr(value), dtype)) not in self._constants:
            tensor = numpy_helper.from_array(np.array(value, dtype))
            self._constants[key] = self("Constant", value=tensor)
        return self._constants[key]

    def weight(self, element, *shape):
        tensor = TensorProto(name=self.names(1)[0], data_type=element, dims=shape)
        length = math.prod(shape) * helper.tensor_dtype_to_np_dtype(element).itemsize
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in ("location", "model.onnx.data"), ("length", str(length)):
            tensor.external_data.add(key=key, value=value)
        self._weights.append(tensor)
        return tensor.name

    def angles(self, width):
        return [self.weight(F16, self._config["max_position_embeddings"], width // 2) for _ in "cs"]

    def embedded(self):
        return self("Gather", self("Transpose", self._table, perm=[1, 0]), self._ids)

    def product(self, x, inputs, outputs):
        return self("MatMul", x, self.weight(F16, inputs, outputs))

    def norm(self, x, width, element):
        attributes = {"epsilon": _EPSILON, "axis": -1, "stash_type": 1}
        return self("SimplifiedLayerNormalization", x, self.weight(element, width), **attributes)

    def skip_norm(self, residual, added, element, gives_sum=True):
        normed, total = self.names(2)
        inputs = residual, added, self.weight(element, self._config["hidden_size"])
        outputs = [normed, "", "", total] if gives_sum else [normed]
        self("SkipSimplifiedLayerNormalization", *inputs, outputs=outputs, epsilon=_EPSILON)
        return normed, total

    def mlp(self, x, activate):
        hidden, inner = self._config["hidden_size"], self._config["intermediate_size"]
        gate, up = (self.product(x, hidden, inner) for _ in range(2))
        return self.product(self("Mul", activate(gate), up), inner, hidden)

    def attend(self, layer, operands, kv_heads, width, angles, window=None, *, scale):
        pasts, presents, length = [], [], "sliding_length" if window else "sequence_length"
        for part in "key", "value":
            shape = ["batch_size", kv_heads, f"past_{length}", width]
            pasts.append(self.input(f"past_key_values.{layer}.{part}", F16, shape))
            presents.append(f"present.{layer}.{part}")
            shape[2] = f"total_{length}"
            self._outputs.append(helper.make_tensor_value_info(presents[-1], F16, shape))
        return self(
            "GroupQueryAttention",
            *(*operands, *pasts, *self._lengths, *(angles or ("", "")), "", "", ""),
            outputs=[*self.names(1), *presents],
            num_heads=self._config["num_attention_heads"],
            kv_num_heads=kv_heads,
            scale=scale,
            local_window_size=window or -1,
            softcap=0.0,
            do_rotary=int(bool(angles)),
            rotary_interleaved=0,
            sliding_window_cache=window and 1,
        )[0]

    def head(self, x):
        last = self("Unsqueeze", self("Gather", x, self.constant(-1), axis=1), self.constant([1]))
        return self("MatMul", last, self._table)

    def finish(self, logits):
        assert self._nodes[-1].output == [logits]
        self._nodes[-1].output[0] = "logits"
        shape = ["batch_size", 1, self._config["vocab_size"]]
        self._outputs.insert(0, helper.make_tensor_value_info("logits", F16, shape))

    def model(self):
        graph = helper.make_graph(self._nodes, "peer", self._inputs, self._outputs, self._weights)
        opsets = [helper.make_opsetid("", 22), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, ir_version=10, opset_imports=opsets)
