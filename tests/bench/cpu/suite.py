"""The models, their builds and the targets, and the folders that hold them."""

from dataclasses import dataclass, field

import numpy as np

import attnc
from attnc.checkpoints.locate import locate
from attnc.frontend.load import load
from tests.bench.models import checkpoint
from tests.bench.peer import CACHE, builder_export

CAPACITY = 8192
PEER, MIXED = "builder int4", "builder k_quant_mixed"
_RECIPES = {PEER: None, MIXED: "k_quant_mixed"}


@dataclass(frozen=True)
class Build:
    """Options for `attnc.compile`, and targets as shares of the peer's figures.

    `decode` and `prefill` have one for each of the model's lengths.
    """

    options: dict
    calibrated: bool = False
    decode: tuple = ()
    prefill: tuple = ()
    kl: float | None = None
    size: float | None = None


@dataclass(frozen=True)
class Model:
    """A `published` model has real weights, and so an accuracy. The others have random ones."""

    title: str
    builds: dict = field(repr=False)
    lengths: tuple = ()
    peers: tuple = (PEER,)
    published: str | None = None
    precision: str = "int4"


_INT4, _SMALL, _FAST = ({"quant": quant} for quant in ("int4", "int4_small", "int8_fast"))
_CACHE = {"cache_dtype": "int8"}
_LENGTHS = (128, 512, 2048, 6000)
SMALLEST, FASTEST = "int4_small, calibrated, int8 cache", "int8_fast, int8 cache"


def _smollm2(size, kls, **fields):
    builds = {
        "int4": Build(_INT4, kl=kls[0], size=1.15),
        "int4_small": Build(_SMALL, kl=kls[1], size=1.00),
        "int4_small, calibrated": Build(_SMALL, True, kl=kls[2], size=1.00),
        "int8_fast": Build(_FAST, kl=kls[3]),
    }
    return Model(
        f"SmolLM2-{size}", builds, published=f"HuggingFaceTB/SmolLM2-{size}-Instruct", **fields
    )


MODELS = {
    "qwen3": Model(
        "Qwen3-0.6B",
        {
            "int4": Build(_INT4, False, (1.10, 1.08, 1.05, 1.00), (1.00, 0.90, 0.72, 0.78)),
            SMALLEST: Build(
                _SMALL | _CACHE, True, (1.00, 0.88, 0.62, 0.48), (0.95, 0.80, 0.68, 0.75)
            ),
            FASTEST: Build(
                _FAST | _CACHE, True, (1.35, 1.20, 0.85, 0.60), (0.55, 0.55, 0.62, 0.72)
            ),
        },
        _LENGTHS,
        (PEER, MIXED),
    ),
    "gemma3": Model(
        "Gemma-3 1B",
        {
            SMALLEST: Build(
                _SMALL | _CACHE, True, (1.00, 0.98, 0.95, 0.85), (0.95, 0.80, 0.65, 0.58)
            )
        },
        _LENGTHS,
    ),
    # Nothing was tuned on this one.
    "smollm2-360m": Model(
        "SmolLM2-360M",
        {
            "int4": Build(_INT4),
            "int4, calibrated": Build(_INT4, True),
            SMALLEST: Build(_SMALL | _CACHE, True),
            FASTEST: Build(_FAST | _CACHE, True),
        },
        (2048,),
        (PEER, MIXED),
        "HuggingFaceTB/SmolLM2-360M-Instruct",
    ),
    "smollm2-135m": _smollm2("135M", (0.42, 0.80, 0.55, 0.08), peers=(PEER, MIXED)),
    "smollm2-1.7b": _smollm2("1.7B", (0.50, 0.95, 0.70, 0.15)),
    "thin-gemma4": Model(
        "Thin Gemma-4",
        {"contrib": Build({"contrib": True}, decode=(1.00, 0.85, 0.55)), "standard": Build({})},
        (128, 2048, 7900),
        precision="fp32",
    ),
}


def source(name):
    """The model's spec, and its checkpoint's folder."""
    if not MODELS[name].published:
        folder = checkpoint(name, CACHE / name)
        return folder / "model.kv", folder
    if not (spec := CACHE / name / "model.kv").exists():
        spec.parent.mkdir(parents=True, exist_ok=True)
        attnc.init(MODELS[name].published, spec)
    return spec, locate(load(spec, {}).model.checkpoint)


def folder_of(name, label, *, all_logits=False):
    """Made unless it is up to date. attnc's folders follow the compiler as it is now."""
    model, (spec, weights) = MODELS[name], source(name)
    stem = (_RECIPES[label] or "builder") if label in _RECIPES else label.replace(", ", "-")
    out = CACHE / name / (stem.replace(" ", "-") + "-all" * all_logits)
    if label in _RECIPES:
        given = {"all_logits": all_logits, "recipe": _RECIPES[label]}
        return builder_export(weights, out, model.precision, **given)
    build = model.builds[label]
    options = {"weights": weights, "capacity": CAPACITY, **build.options}
    if build.calibrated:
        options["scales"] = scales = CACHE / name / "calibration.json"
        if not scales.exists():
            text = [] if model.published else [random_ids(name, 128, seed=1)]
            attnc.calibrate(spec, text=text, weights=weights, scales=scales, **_INT4)
    return attnc.compile(spec, out, logits="all" if all_logits else None, **options).folder


def random_ids(name, count, seed=0):
    """Clear of the special ones at both ends of a vocabulary."""
    vocab = load(source(name)[0], {}).model.vocab
    return np.random.default_rng(seed).integers(vocab // 8, vocab // 2, count).tolist()
