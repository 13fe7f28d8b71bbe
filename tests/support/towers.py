"""Tiny checkpoints whose towers have every part of the published ones, and image files."""

import functools
import json
from types import SimpleNamespace

import numpy as np
from PIL import Image
from safetensors.numpy import load_file, save_file

import attnc
from tests.support import tiny_tokenizer as ids
from tests.support.tiny import MORE_CONFIGS, make, tiny

_SIZES = {"hidden_size": 32, "intermediate_size": 48}
_GEMMA4 = _SIZES | {
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "patch_size": 2,
    "position_embedding_size": 256,
    "rope_parameters": {"rope_type": "default", "rope_theta": 20.0},
}
_GEMMA3 = _SIZES | {
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "patch_size": 2,
    "image_size": 64,
    "vision_use_head": False,
}
_QWEN = _SIZES | {
    "depth": 3,
    "num_heads": 2,
    "patch_size": 4,
    "out_hidden_size": 64,
    "num_position_embeddings": 25,
}
_DEEP = _QWEN | {"deepstack_visual_indexes": [0, 1]}
_QWEN_IDS = {
    "vision_start_token_id": ids.BEGIN_IMAGE,
    "image_token_id": ids.IMAGE,
    "vision_end_token_id": ids.END_IMAGE,
    "video_token_id": ids.VIDEO,
}
_VL_MOE = {
    "model_type": "qwen3_vl_moe",
    "architectures": ["Qwen3VLMoeForConditionalGeneration"],
    "text_config": MORE_CONFIGS["qwen3_vl"]["text_config"]
    | {"model_type": "qwen3_vl_moe_text", "max_position_embeddings": 1024}
    | {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 48},
}
_SMALL = "    min_pixels = 256,\n    max_pixels = 4096,\n"
_GEMMA3_MARKS = ("<start_of_image>", "<image_soft_token>", "<end_of_image>")
_QWEN_MARKS = ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>")
_GEMMA4_MARKS = ids.SPECIALS[ids.BEGIN_IMAGE : ids.END_IMAGE + 1]

# The checkpoint that each starts from, its tower, its top-level keys, and its marks for an image.
TOWERS = {
    "gemma4-e": ("gemma4-e", _GEMMA4 | {"use_clipped_linears": True}, {}, _GEMMA4_MARKS),
    "gemma4-26b": ("gemma4-26b", _GEMMA4 | {"standardize": True}, {}, _GEMMA4_MARKS),
    "gemma3": ("gemma3-multimodal", _GEMMA3, {"mm_tokens_per_image": 256}, _GEMMA3_MARKS),
    "qwen3_vl": ("qwen3_vl", _DEEP, _QWEN_IDS, _QWEN_MARKS),
    "qwen3_vl_moe": ("qwen3_vl", _DEEP, _QWEN_IDS, _QWEN_MARKS),
    "qwen3_5": ("qwen3_5", _QWEN, _QWEN_IDS, _QWEN_MARKS),
    "qwen3_5_moe": ("qwen3_5_moe", _QWEN, _QWEN_IDS, _QWEN_MARKS),
}


@functools.cache
def seeing(name):
    """The checkpoint of that name, made once in a test session. Do not change its files."""
    base, tower, keys, marks = TOWERS[name]
    folder = tiny("llama").folder.with_name(f"seeing-{name}")
    changes = _VL_MOE if name == "qwen3_vl_moe" else {}
    made = make(base, folder, vision_config=tower, max_position_embeddings=1024, **changes)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | keys))
    text = (folder / "tokenizer.json").read_text()
    for old, new in zip(_GEMMA4_MARKS, marks, strict=True):
        text = text.replace(f'"{old}"', f'"{new}"')
    (folder / "tokenizer.json").write_text(text)
    (folder / "preprocessor_config.json").write_text(json.dumps(_processor(name)))
    tensors = load_file(folder / "model.safetensors")
    tensors = {key: np.asarray(_suited(key, array), np.float32) for key, array in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    spec = attnc.init(folder, folder.with_name(f"{folder.name}.kv"))
    if name.startswith("qwen"):
        spec.write_text(spec.read_text().replace("    start = ", f"{_SMALL}    start = "))
    return SimpleNamespace(folder=folder, spec=spec, tokens=made.tokens)


def _processor(name):
    """The published settings, but for the size of a patch and of Qwen's images."""
    halves = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    if name.startswith("gemma4"):
        return {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 2}
    if name == "gemma3":
        size = {"height": 64, "width": 64}
        return {"image_processor_type": "Gemma3ImageProcessor", "size": size, **halves}
    size = {"shortest_edge": 256, "longest_edge": 4096}
    return {
        "image_processor_type": "Qwen2VLImageProcessor",
        "patch_size": 4,
        "size": size,
        **halves,
    }


def _suited(key, array):
    if array.ndim == 0:  # bounds, which must cut some values off and not all
        return (-1.5 if key.endswith("min") else 1.5) + array / 10
    if array.ndim > 3:  # a convolution
        return array * (array.shape[-1] / array[0].size) ** 0.5
    return array * 4 if "position_embedding" in key or "pos_embed" in key else array


def reference(checkpoint):
    """transformers' own forward call, which builds its masks and positions from the token types."""
    import torch
    import transformers

    loader = transformers.AutoModelForImageTextToText
    model = loader.from_pretrained(checkpoint.folder, dtype="float32", attn_implementation="eager")
    names = {"pixel_position_ids": "image_position_ids"}
    types = "token_type_ids" if model.config.model_type == "gemma3" else "mm_token_type_ids"

    def logits(tokens, media=None):
        row = torch.tensor([tokens])
        inputs = {names.get(name, name): torch.tensor(x) for name, x in (media or {}).items()}
        inputs[types] = (row == ids.IMAGE).long()
        with torch.no_grad():
            return model(input_ids=row, use_cache=False, **inputs).logits[0].numpy()

    logits.model = model
    return logits


def features(model, image):
    """transformers' features of one image, with any further levels beside them."""
    import torch

    with torch.no_grad():
        found = model.model.get_image_features(*map(torch.tensor, image.values()))
    levels = [found.pooler_output, *(found.get("deepstack_features") or ())]
    return np.concatenate([level[0].numpy() for level in levels], axis=-1)


def picture(path, width, height):
    """Smooth colours with some grain."""
    random = np.random.default_rng(width)
    coarse = Image.fromarray(random.integers(0, 256, (4, 5, 3), np.uint8))
    pixels = np.asarray(coarse.resize((width, height), Image.BICUBIC)).astype(int)
    pixels += random.integers(-9, 10, pixels.shape)
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path)
    return path
