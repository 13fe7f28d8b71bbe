"""The ready specs' CUDA builds at full size, without weights."""

import re
import tempfile
from pathlib import Path

import attnc
from attnc.resources import SPECS

ROOM = 131072
BUILDS = {
    "standard": {"contrib": False},
    "contrib": {"contrib": True},
    "capture": {"contrib": False, "capture": True},
    "contrib-capture": {"contrib": True, "capture": True},
    "int4": {"quant": "int4"},
}


def ready(name, scratch, *, layers=None, capture=False, **options):
    """The folder of a ready spec's CUDA target, without weights. Fewer `layers` are quicker."""
    text = re.sub(r"positions = \d+", f"positions = {2 * ROOM}", (SPECS / f"{name}.kv").read_text())
    if layers:
        text = re.sub(r"(?m)^(  layers = (?:repeat|cycle)\(.*, )\d+\)$", rf"\g<1>{layers})", text)
    spec = Path(tempfile.mkdtemp(dir=scratch), f"{name}.kv")
    spec.write_text(text + "cache { needs = [graph_capture] }\n" * capture)
    options = {"target": "cuda", "dtype": "f16", "capacity": ROOM, **options}
    return attnc.compile(spec, spec.with_name("out"), no_weights=True, **options).folder
