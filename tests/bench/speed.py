"""The figures and the plot of docs/performance.md: `python -m tests.bench.speed`.

Run it on a quiet machine. It takes up to an hour; name parts to run only those.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import attnc
from attnc.benchmark.race import Laps, decode_steps, require_agreement, run_once, token_rows
from attnc.runtime.genai_session import GenaiSession
from attnc.tables import table
from tests.bench.models import smollm2, thin_gemma4
from tests.bench.peer import builder_export

CAPACITY = 8192
LENGTHS = (128, 2048, 7900)
# Where a session's weights land in memory moves its times by several percent, so each round loads
# both models anew, in the other order.
ROUNDS = {128: 7, 2048: 3, 7900: 1}
MODELS = {"Thin Gemma-4": thin_gemma4, "SmolLM2-135M": smollm2}
PLOT = Path(__file__).parents[2] / "docs" / "performance.png"


class Bench:
    def __init__(self, scratch):
        self.scratch = scratch
        self.ours, self.peer = {}, {}
        for name, source in MODELS.items():
            self.peer[name] = builder_export(source()[1])
            self.ours[name] = self.compile(name, capacity=CAPACITY)

    def compile(self, name, **options):
        folder = self.scratch / "-".join([name, *map(str, options.values())])
        return attnc.compile(MODELS[name]()[0], folder, **options).folder

    def one_thread(self):
        found = self._against_the_builder(LENGTHS)
        plot(found)

    def two_threads(self):
        self._against_the_builder(LENGTHS, threads=2)

    def batch_of_four(self):
        self._against_the_builder(LENGTHS[:2], batch=4, rounds=1)

    def internal_form(self):
        rows = [["auto / internal", "tokens", "decode"]]
        for name in MODELS:
            internal = self.compile(name, capacity=CAPACITY, form="internal")
            for length in LENGTHS[1:]:
                _, decode = race(self.ours[name], internal, length, ROUNDS[length])
                rows.append([name, str(length), shown(decode)])
        print(table(rows))

    def capacity(self):
        """`attnc bench` gives every model one `max_length`, so this takes the turns itself."""
        name, length, ratios = "Thin Gemma-4", LENGTHS[0], []
        folders = {str(size): self.compile(name, capacity=size) for size in (32768, 512)}
        for turn in range(ROUNDS[length]):
            order = list(folders)[:: -1 if turn % 2 else 1]
            sessions = {size: GenaiSession(folders[size], threads=1) for size in order}
            laps = {size: Laps() for size in sessions}
            rows = token_rows(list(sessions.values()), 1, length + decode_steps(8))
            for _ in range(5):
                run_once(sessions, rows, length, laps)
            require_agreement(sessions, laps, length)
            large, small = (statistics.median(laps[size].decode) for size in folders)
            ratios.append(large / small)
        print(f"{name}, decode at 128 tokens, capacity 32768 / 512: {shown(ratios)}")

    def memory(self):
        name = "Thin Gemma-4"
        rows = [["peak MiB", "tokens", "step", ""]]
        runs = [(self.peer[name], 7900, "prompt"), (self.peer[name], 7900, "turn")]
        runs += [(self.ours[name], 7900, step) for step in ("prompt", "turn", "image")]
        runs += [(self.ours[name], length, "prompt") for length in (1975, 3950)]
        for folder, length, step in runs:
            settings = {"repeats": 1, "tokens": 1, "max_length": CAPACITY, "memory": step}
            peak = attnc.bench(folder, lengths=[length], **settings).measurements[0].peak_memory
            who = "builder" if folder == self.peer[name] else "attnc"
            rows.append([who, str(length), step, f"{peak / 2**20:.0f}"])
        print(table(rows))

    def _against_the_builder(self, lengths, rounds=None, **settings):
        found, rows = {}, [["attnc / builder", "tokens", "prefill", "decode"]]
        for name in MODELS:
            for length in lengths:
                count = rounds or ROUNDS[length]
                ratios = race(self.ours[name], self.peer[name], length, count, **settings)
                found[name, length] = ratios
                rows.append([name, str(length), *map(shown, ratios)])
        print(table(rows))
        return found


def race(ours, other, length, rounds, **settings):
    """Each round's ratio of prefill times, and of decode times."""
    settings |= {"repeats": 3 if length == 128 else 1, "max_length": CAPACITY, "memory": "none"}
    prefill, decode = [], []
    for turn in range(rounds):
        order = -1 if turn % 2 else 1
        tokens = 8 if length == 128 else 48
        result = attnc.bench(*[ours, other][::order], lengths=[length], tokens=tokens, **settings)
        mine, theirs = result.measurements[::order]
        prefill.append(mine.prefill.median / theirs.prefill.median)
        decode.append(mine.decode.median / theirs.decode.median)
    return prefill, decode


def shown(ratios):
    spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else ""
    return f"{statistics.median(ratios):.2f}{spread}"


def plot(found):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.2), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for phase, (panel, title) in enumerate(zip(panels, ["Prefill", "Decode"], strict=True)):
        for index, name in enumerate(MODELS):
            medians = [statistics.median(found[name, length][phase]) for length in LENGTHS]
            places = [i + 0.38 * index - 0.19 for i in range(len(LENGTHS))]
            bars = panel.bar(places, medians, 0.36, label=name)
            panel.bar_label(bars, fmt="%.2f", label_type="center", color="white")
        panel.axhline(1, color="black", linewidth=1, linestyle="--")
        panel.set(title=title, xlabel="tokens", ylim=(0, 1.35))
        panel.set_xticks(range(len(LENGTHS)), map(str, LENGTHS))
    panels[0].set_ylabel("attnc's time / the builder's")
    panels[0].legend(frameon=False, ncols=2, loc="upper center")
    figure.savefig(PLOT, dpi=110)


def main():
    parts = ["one_thread", "two_threads", "batch_of_four", "internal_form", "capacity", "memory"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    chosen = parser.parse_args().parts or parts
    if unknown := set(chosen) - set(parts):
        parser.error(f"no such part: {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(Path(scratch))
        for part in chosen:
            print(f"\n{part.replace('_', ' ')}", flush=True)
            getattr(bench, part)()


if __name__ == "__main__":
    main()
