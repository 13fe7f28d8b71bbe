"""One int4 layer of experts against QMoE on the CPU: `python -m tests.bench.experts`.

The layer has the size of Gemma-4 26B's, and random weights. Its activation is SwiGLU, since the
CPU's QMoE has no GeGLU. Both graphs include the router. It takes under a minute.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime as ort

from attnc.columns import aligned
from attnc.emission.graph import Builder
from attnc.emission.onnx_model import to_bytes
from attnc.emission.ops.tensors import TensorEmitter
from attnc.lowering.storage import DATA_FILE
from tests.support.mixture import planned

SIZES = {"count": 128, "active": 8, "width": 704, "hidden": 2816}
STEPS = {1: 200, 128: 12}  # tokens: steps in a round


def graph(plan, fused):
    """From token ids to the layer's result."""
    b, program = Builder("layer"), plan.model.decoder
    ((layer, stored),) = plan.storage.experts.items()
    emitter, ids = TensorEmitter(b, plan), {"tokens": b.input("ids", "i64", ("tokens",))}
    if fused:
        x, scores = (emitter.run(program.ancestors(t), ids) for t in layer.inputs[:2])
        up, down = (
            [emitter.weights.stack(blob, stored) for blob in m.blobs]
            for m in (stored.up, stored.down)
        )
        (result,) = b.several(
            "QMoE",
            1,
            *(x, scores, *up, None, *down),
            domain="com.microsoft",
            k=layer.op.active,
            normalize_routing_weights=1,
            activation_type="swiglu",
            swiglu_fusion=1,
            expert_weight_bits=4,
            block_size=stored.up.block,
            accuracy_level=4,
        )
    else:
        result = emitter.run(program.ancestors(layer), ids)
    b.output(result, "result", "f32", ("tokens", layer.width))
    return to_bytes(b.finish(), plan.target, plan.storage.offsets)


def session(plan, folder, fused, threads):
    """The same weights for both, but QMoE wants gate and up interleaved."""
    folder.mkdir()
    (stored,), random = plan.storage.experts.values(), np.random.default_rng(0)
    with (folder / DATA_FILE).open("wb") as file:
        for blob in (blob for item in plan.storage.items for blob in item.blobs):
            if blob.element == "u8":
                array = np.frombuffer(random.bytes(blob.bytes), np.uint8)
            else:
                spread = 0.005 if blob.name.endswith("scales") else blob.shape[-1] ** -0.25
                array = random.standard_normal(blob.shape, np.float32) * np.float32(spread)
            if fused and not stored.interleaved and blob in stored.up.blobs:
                halves = array.reshape(stored.count, 2, blob.shape[0] // stored.count // 2, -1)
                array = halves.swapaxes(1, 2)
            file.seek(plan.storage.offsets[blob.name])
            file.write(np.ascontiguousarray(array).data)
    (folder / "model.onnx").write_bytes(graph(plan, fused))
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.enable_mem_pattern = plan.session_options.get("enable_mem_pattern", True)
    # An idle session's threads would spin on the cores that the other is timed on.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return ort.InferenceSession(folder / "model.onnx", options)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    for name, size in SIZES.items():
        parser.add_argument(f"--{name}", type=int, default=size)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        target = 'quant = int4, quant_overrides = [["table", none]]'
        plan = planned(Path(scratch), target=target, **{n: getattr(given, n) for n in SIZES})
        sessions = [session(plan, Path(scratch, str(f)), f, given.threads) for f in (False, True)]
        random, rows = np.random.default_rng(1), [["tokens", "attnc ms", "QMoE ms", "ratio"]]
        for tokens, steps in STEPS.items():
            feeds = [{"ids": random.integers(0, given.hidden, tokens)} for _ in range(steps)]
            ours, theirs = (each.run(None, feeds[0])[0] for each in sessions)
            assert np.linalg.norm(ours - theirs) < 0.05 * np.linalg.norm(theirs)
            times = {each: [] for each in sessions}
            for each in sessions * given.rounds:
                for feed in feeds:
                    start = time.perf_counter()
                    each.run(None, feed)
                    times[each].append(time.perf_counter() - start)
            ours, theirs = (1e3 * statistics.median(laps) for laps in times.values())
            rows.append([str(tokens), f"{ours:.2f}", f"{theirs:.2f}", f"{ours / theirs:.2f}"])
    print(aligned(rows))


if __name__ == "__main__":
    main()
