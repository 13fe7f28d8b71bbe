"""A byte-level tokenizer with Gemma-4's media strings, which genai and transformers both load."""

import json

SPECIALS = (
    "<pad>",
    "<eos>",
    "<bos>",
    "<unk>",
    "<|image>",
    "<|image|>",
    "<image|>",
    "<|audio>",
    "<|audio|>",
    "<audio|>",
    "<|video|>",
)
PAD, STOP, BOS, UNKNOWN, BEGIN_IMAGE, IMAGE, END_IMAGE, BEGIN_AUDIO, AUDIO, END_AUDIO, VIDEO = (
    range(len(SPECIALS))
)
FIRST_TEXT_TOKEN = len(SPECIALS)

_SPACE = "\u2581"
_CHAT = (
    "{{ bos_token }}{% for m in messages %}{{ m['role'] }}: {{ m['content'] }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def write(folder, vocab):
    """Write a tokenizer of `vocab` entries. It can spell any text if there are at least 384."""
    pieces = [*SPECIALS, *(f"<0x{byte:02X}>" for byte in range(256)), _SPACE]
    pieces += [*map(chr, range(33, 127)), "\n", "th"]
    pieces += [f"w{i}" for i in range(vocab - len(pieces))]
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    added = [{"id": i, "content": s, **flags, "special": True} for i, s in enumerate(SPECIALS)]
    restore_spaces = {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "}
    tokenizer = {
        "version": "1.0",
        "added_tokens": added,
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE},
        "pre_tokenizer": None,
        "post_processor": None,
        "decoder": {
            "type": "Sequence",
            "decoders": [restore_spaces, {"type": "ByteFallback"}, {"type": "Fuse"}],
        },
        "model": {
            "type": "BPE",
            "unk_token": SPECIALS[UNKNOWN],
            "byte_fallback": True,
            "vocab": {piece: i for i, piece in enumerate(pieces[:vocab])},
            "merges": [["t", "h"]] if "th" in pieces[:vocab] else [],
        },
    }
    config = {
        "tokenizer_class": "GemmaTokenizer",
        "pad_token": SPECIALS[PAD],
        "eos_token": SPECIALS[STOP],
        "bos_token": SPECIALS[BOS],
        "unk_token": SPECIALS[UNKNOWN],
        "mask_token": None,
        "add_bos_token": False,
        "chat_template": _CHAT,
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
