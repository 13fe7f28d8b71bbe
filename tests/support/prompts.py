"""Small tokenizers of each kind that checkpoints have, and three ways to get a prompt's ids."""

import functools
import json
import shutil
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

import attnc
from attnc.prompts.encoder import Encoder

SPECIALS = ["<unk>", "<s>", "</s>", "<turn>"]
PLAIN = "{{ bos_token }}{% for m in messages %}<turn>{{ m['content'] }}</s>{% endfor %}"
CONVERSATIONS = [
    [{"role": "user", "content": "Why is the sky blue?"}],
    [
        {"role": "system", "content": "Be brief,   1 or 23 words.\n"},
        {"role": "user", "content": "\u3000Grüße, 你好 👋\u00a0"},
        {"role": "assistant", "content": "<think>the sea</think> It's the sea. "},
        {"role": "user", "content": "And  the other?"},
    ],
]
_TEXT = [
    (Path(attnc.__file__).parent / "verification/prose.txt").read_text(encoding="utf-8"),
    *["café [INST] a    b   1\n"] * 20,
]


@functools.cache
def _trained(kind):
    tokenizer = Tokenizer(models.BPE())
    is_bytes = kind == "bytes"
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    if not is_bytes:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    extra = [] if is_bytes else [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = trainers.BpeTrainer(
        vocab_size=500,
        special_tokens=SPECIALS + extra,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet() if is_bytes else [],
        show_progress=False,
    )
    # SentencePiece trains on lines, so no piece holds a line end.
    tokenizer.train_from_iterator(_TEXT if is_bytes else "".join(_TEXT).splitlines(), trainer)
    data = json.loads(tokenizer.to_str())
    data["added_tokens"] = data["added_tokens"][: len(SPECIALS)]
    data["model"]["byte_fallback"] = not is_bytes
    return json.dumps(data)


def byte_level(digits=False, nfc=False):
    tokenizer = Tokenizer.from_str(_trained("bytes"))
    tokenizer.decoder = decoders.ByteLevel()
    if digits:
        steps = [pre_tokenizers.Digits(individual_digits=True), tokenizer.pre_tokenizer]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    if nfc:
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def sentencepiece(scheme):
    """`prepend` is the layout of transformers 4, and the others are Metaspace's schemes."""
    tokenizer = Tokenizer.from_str(_trained("pieces"))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    if scheme == "prepend":
        marks = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Sequence(marks), None
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    return tokenizer


def save(handmade, tokenizer, **config):
    """Give the checkpoint this tokenizer. A setting of `...` is left out."""
    handmade.enlarge_vocabulary(512)
    tokenizer.save(str(handmade.folder / "tokenizer.json"))
    usual = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": PLAIN}
    config = usual | {"bos_token": "<s>", "eos_token": "</s>"} | config
    handmade.json("tokenizer_config.json", **{k: v for k, v in config.items() if v is not ...})


def in_transformers(folder, conversations=CONVERSATIONS):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return [
        tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        for messages in conversations
    ]


def in_run(folder, conversations=CONVERSATIONS):
    return [*map(Encoder(folder).encode, conversations)]


def in_genai(folder, conversations=CONVERSATIONS):
    import onnxruntime_genai as genai

    tokenizer = genai.Tokenizer(genai.Model(str(folder)))
    tokenizer.update_options(add_special_tokens="false")
    texts = (tokenizer.apply_chat_template(messages=json.dumps(each)) for each in conversations)
    return [tokenizer.encode(text).tolist() for text in texts]


def with_the_checkpoints_files(handmade):
    """A copy of the compiled folder as a release that only copied the tokenizer wrote it."""
    folder = Path(shutil.copytree(handmade.out, handmade.root / "copied"))
    for file in [*folder.glob("tokenizer*"), *folder.glob("chat_template*")]:
        file.unlink()
    shutil.copytree(handmade.folder, folder, dirs_exist_ok=True)
    return folder
