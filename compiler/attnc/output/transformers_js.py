"""`--layout transformers.js`: the plan, file names and configs that that library loads."""

from __future__ import annotations

import json
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from attnc import manifest, targets
from attnc.backends.registry import BACKENDS, HOST
from attnc.checkpoints.tokenizer import CONFIGS, Tokenizer
from attnc.diagnostics import AttncError, Span, error
from attnc.ir.model import Spec
from attnc.lowering.layouts import BrowserLayout
from attnc.lowering.plan import Plan
from attnc.options import Options, spelling
from attnc.output.publishing import as_json
from attnc.prompts.reading import CONFIG, TEMPLATE
from attnc.prompts.stock import GENAI_ONLY

NAME = "transformers.js"
LAYOUT = BrowserLayout(NAME)
BATCH = "batch_size"  # it takes any other symbolic size of a cache for 0
FACTS = tomllib.loads(Path(targets.__file__).with_name("transformers_js.toml").read_text("utf-8"))

# By the weights' size in bits: what its `dtype` option calls them, and the suffix of their files.
_PRECISIONS = {None: ("fp32", ""), 4: ("q4", "_q4"), 8: ("q8", "_quantized")}


def overrides(spec: Spec, options: Options) -> Options:
    """The options that make a spec fit, or a refusal. Its caches start empty, so they must grow."""
    target, spans = spec.target, spec.spans
    if BACKENDS[target.provider] is not HOST:
        raise _refusal(f"a {target.provider} target", spans.get("provider"), "choose a CPU target")
    if target.dtype != "f32":
        raise _refusal(target.dtype, spans.get("dtype"), "use `--dtype f32`, with `--quant` or not")
    if spec.cache.form not in ("auto", "internal"):
        hint = "its caches must grow, so use `--form internal`"
        raise _refusal(f"the {spec.cache.form} form", spans.get("form"), hint)
    if spec.model.media:
        raise _refusal("images or audio", spans.get("media"), "take `media` out of the spec")
    if spec.model.switchable:
        raise _refusal(
            "switchable adapters", spec.model.switchable[0][1].span, "merge one with `--adapter`"
        )
    if any(state.update == "replace" for state in spec.model.states):
        raise _refusal("layers with a recurrent state", spans.get("layers"), None)
    if spelling(options.get("io") or spec.target.io) == "explicit":
        raise _refusal("`--io explicit`", None, "it feeds an attention mask, so leave `--io` out")
    fitting = Options(form="internal")
    if target.pinned_after(FACTS["ort"]):
        if options.get("ort") is not None:
            hint = f"release {FACTS['release']} bundles ORT {FACTS['ort']}, so leave `--ort` out"
            raise _refusal(f"a pin of {target.ort}", None, hint)
        fitting["ort"] = FACTS["ort"]
    return options | fitting


def layout(plan: Plan) -> manifest.Layout:
    graph = f"onnx/model{_precision(plan)[1]}.onnx"
    return {"name": NAME, "graph": graph, "data": f"{graph}_data"}


def files(plan: Plan, copied: Mapping[str, bytes], tokenizer: Tokenizer) -> dict[str, bytes]:
    """The configs that it reads, from the checkpoint's configs and tokenizer files."""
    generation, config = (json.loads(copied.get(name, b"{}")) for name in CONFIGS)
    if isinstance(text := config.pop("text_config", None), dict):  # only that part was compiled
        config = {**config, **text, "architectures": []}
    if config.get("model_type") not in FACTS["decoders"]:
        config |= {"original_model_type": config.get("model_type"), "architectures": []}
        config["model_type"] = FACTS["decoders"][0]
    for key in ("num_hidden_layers", *config.keys() & {"n_layer"}):  # it counts the caches by these
        config[key] = len(plan.model.layers)
    config[f"{NAME}_config"] = {"dtype": _precision(plan)[0], "use_external_data_format": True}
    stops = {"eos_token_id": stop} if (stop := tokenizer.tokens["stop"]) else {}
    made = dict(zip(CONFIGS, (generation | stops, config), strict=True))
    if "tokenizer.json" in copied:
        made |= _tokenizer_configs(copied, tokenizer.template)
    return {name: as_json(content) for name, content in made.items()}


def _tokenizer_configs(copied: Mapping[str, bytes], template: str | None) -> dict[str, Any]:
    """It reads the chat template in no other file, and cannot render one rewritten for genai."""
    config, overlay = (json.loads(copied.get(name, b"{}")) for name in (CONFIG, GENAI_ONLY))
    config["padding_side"] = "left"  # it takes each row's logits from the last column
    if template is None or TEMPLATE not in copied:
        return {CONFIG: config}
    rewritten = {"chat_template": copied[TEMPLATE].decode()}
    return {CONFIG: config | {"chat_template": template}, GENAI_ONLY: overlay | rewritten}


def _precision(plan: Plan) -> tuple[str, str]:
    bits = (getattr(item, "bits", None) for item in plan.storage.items)
    return _PRECISIONS[min(filter(None, bits), default=None)]


def _refusal(what: str, span: Span | None, hint: str | None) -> AttncError:
    return error(f"`--layout {NAME}` cannot take {what}", span, hint)
