"""The divergence that an int8 cache adds on real weights, on text that calibration did not see.

    python -m tests.bench.cache_quality [smollm2 gpt2] [--quant int4] [--tokens N]

The text is `attnc verify`'s prose, followed by this project's licence. Every position is compared
with the same build on a float cache. It takes about a minute for each model.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import attnc
from attnc.prompts.encoder import Encoder
from attnc.resources import SPECS
from attnc.verification import prose
from attnc.verification.comparison import Comparison

STEP = 256
SOURCES = Path(prose.__file__).with_suffix(".txt"), Path(__file__).parents[2] / "LICENSE"


def logits(folder, ids):
    """A step reads its own keys and values rounded, so long steps give what single tokens do."""
    driver = attnc.Driver(folder, max_length=len(ids), threads=1)
    for at in range(0, len(ids), STEP):
        driver.step([ids[at : at + STEP]])
        yield driver.output("logits")[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=["smollm2", "gpt2"])
    parser.add_argument("--quant", default="none")
    parser.add_argument("--tokens", type=int, default=2560)
    given = parser.parse_args()
    for name in given.models:
        with tempfile.TemporaryDirectory() as scratch:
            spec, floats, int8 = SPECS / f"{name}.kv", Path(scratch, "a"), Path(scratch, "b")
            options = {"quant": given.quant, "logits": "all", "scales": Path(scratch, "s.json")}
            attnc.calibrate(spec, model=floats, **options)
            plan = attnc.compile(spec, int8, cache_dtype="int8", **options).explanation.data
            text = "\n".join(source.read_text(encoding="utf-8") for source in SOURCES)
            ids = Encoder(floats).ids(text)[: min(given.tokens, plan["capacity"])]
            pairs = zip(logits(int8, ids), logits(floats, ids), strict=True)
            steps = [(c.divergence, c.agreement) for c in (Comparison(*pair) for pair in pairs)]
        divergence, agreement = np.mean(steps, axis=0)
        worst = max(step[0] for step in steps)
        print(
            f"{name}: {len(ids)} tokens, mean KL {divergence:.4f} "
            f"(worst {STEP}: {worst:.4f}), top-1 {agreement:.1%}"
        )


if __name__ == "__main__":
    main()
