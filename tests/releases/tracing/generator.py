"""Traces a prompt and a few generated tokens through genai's CUDA wheel."""

import gc
import json
import tempfile

import numpy as np

from attnc.runtime.libraries import genai
from attnc.runtime.profiling import native_log
from tests.releases.tracing import device
from tests.releases.tracing.decoder import mapped_weights
from tests.releases.tracing.folders import HollowFolder
from tests.releases.tracing.records import Step, Trace

_TEXT = 11


def trace(source, prompts, tokens, image, search):
    with tempfile.TemporaryDirectory() as scratch, native_log.captured(native_log.FATAL):
        folder = HollowFolder(source, scratch)
        gc.collect()
        before = device.allocated()
        model = load(folder)
        loaded, results = device.allocated() - before, []
        for prompt in prompts:
            room = prompt.room or prompt.new + tokens + 1
            generator, run = prompted(model, folder, prompt._replace(room=room), image, search)
            runs = [(prompt, run, device.allocated("peak"))]
            for past in range(prompt.new, prompt.new + tokens):
                if run.error:
                    break
                with device.recording() as run:
                    generator.generate_next_token()
                runs.append((Step(past, 1, prompt.batch, room), run, device.allocated("peak")))
            del generator
            results += [
                Trace(step, loaded, 0, run.peak, run.error, events=run.events, total=most - before)
                for step, run, most in runs
            ]
        return results


def prompted(model, folder, prompt, image, search):
    """A new generator that has given its first token, and the recording of that."""
    og = genai()
    params = og.GeneratorParams(model)
    params.set_search_options(max_length=prompt.room, batch_size=prompt.batch, **search)
    generator = og.Generator(model, params)
    ids = np.full((prompt.batch, prompt.new), _TEXT, np.int32)
    # The vision graph reads back how many patches are real, for the pixels and for their grid.
    with device.recording(prompt.reads, [np.int32(image)] * 2 if image else ()) as run:
        if image:
            arrays, tensors = _with_image(ids, image, folder), og.NamedTensors()
            for name, array in arrays.items():
                tensors[name] = array
            generator.set_inputs(tensors)
        else:
            generator.append_tokens(ids)
        generator.generate_next_token()
    return generator, run


def _with_image(ids, patches, folder):
    media = folder.manifest["contract"]["media"]
    ids[0, 1 : 1 + patches] = media["image_token"]
    return {
        "input_ids": ids,
        "pixel_values": np.zeros((1, patches, media["patch_width"]), np.float32),
        "pixel_position_ids": np.zeros((1, patches, 2), np.int64),
        "num_image_tokens": np.array([patches], np.int64),
    }


def load(folder):
    model = folder.config["model"]
    for graph in model.values():
        settings = graph.get("session_options", {}) if isinstance(graph, dict) else {}
        for provider in settings.get("provider_options", ()):
            provider.get("cuda", {}).update(mapped_weights())
    model["decoder"]["session_options"] |= {"intra_op_num_threads": 1, "log_severity_level": 4}
    (folder.path / "genai_config.json").write_text(json.dumps(folder.config))
    return genai().Model(str(folder.path))
