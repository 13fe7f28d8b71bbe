"""Speed against accuracy, for the one model of which both are measured."""

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure

from tests.bench.cpu.report import mean_kl
from tests.bench.cpu.suite import MODELS

MODEL = "smollm2-360m"
_OURS, _THEIRS = "#0b63ce", "#6e7781"
_MARKERS = "osD^"


def draw(results, file):
    found, machine = results["models"][MODEL], results["machine"]
    (race,) = found["speed"]
    length, builds = race["length"], [*MODELS[MODEL].builds]
    figure = Figure(figsize=(8.4, 4.1), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    titles = f"Reading a prompt of {length:,} tokens", "Generating after it"
    for axes, phase, tokens, title in zip(
        panels, ("prefill", "decode"), (length, 1), titles, strict=True
    ):
        rates = {label: tokens / np.median(seconds) for label, seconds in race[phase].items()}
        for label, accuracy in found["accuracy"].items():
            ours = label in builds
            axes.plot(
                rates[label],
                mean_kl(accuracy),
                _MARKERS[(builds if ours else MODELS[MODEL].peers).index(label)],
                color=_OURS if ours else _THEIRS,
                markersize=9,
                label=f"attnc {label}" if ours else f"genai {label}",
            )
        axes.set(title=title, xlabel="Tokens a second", xlim=(0, 1.12 * max(rates.values())))
        axes.grid(color="#e6e8eb")
        axes.spines[["top", "right"]].set_visible(False)
    worst = max(map(mean_kl, found["accuracy"].values()))
    panels[0].set(ylabel="KL from f32 (up is more accurate)", ylim=(1.1 * worst, 0))
    figure.legend(
        *panels[0].get_legend_handles_labels(),
        loc="outside lower center",
        ncols=3,
        frameon=False,
        fontsize=9,
    )
    where = "{threads} threads of {processor}".format_map(machine)
    figure.suptitle(f"{MODELS[MODEL].title} in stock onnxruntime-genai, on {where}", fontsize=10)
    with mpl.rc_context({"svg.hashsalt": "attnc"}):  # the same results give the same file
        figure.savefig(file, metadata={"Date": None} if file.suffix == ".svg" else None)
