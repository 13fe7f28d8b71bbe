"""Stock onnxruntime-genai as a server would drive it, on the CPU provider."""

import json
import shutil

import numpy as np
import onnxruntime_genai as genai


def offers(kind, member):
    return hasattr(getattr(genai, kind), member)


def loaded(folder):
    config = genai.Config(str(folder))
    config.clear_providers()
    config.overlay(
        json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": 1}}}})
    )
    return genai.Model(config)


def solo(folder, prompt, count, **speculation):
    """The greedy tokens of one prompt, and genai's counts of its speculation."""
    params = genai.GeneratorParams(model := loaded(folder))
    params.set_search_options(max_length=len(prompt) + count, do_sample=False)
    if speculation:
        params.set_speculative_options(**speculation)
    generator = genai.Generator(model, params)
    generator.append_tokens(np.array(prompt, np.int32))
    while not generator.is_done():
        generator.generate_next_token()
    return generator.get_sequence(0)[len(prompt) :].tolist(), generator.get_speculative_stats()


def batched(folder, prompts, counts):
    """The Engine's greedy tokens for requests that all arrive at once."""
    engine = genai.Engine(loaded(folder))
    requests = [engine.create_request() for _ in prompts]
    for request, prompt, count in zip(requests, prompts, counts, strict=True):
        options = genai.TurnOptions(request)
        options.set_max_generated_tokens(count)
        request.begin_turn(np.array(prompt, np.int32), options)
    tokens, events = [[] for _ in prompts], engine.create_event_buffer(len(prompts))
    while engine.has_pending_requests():
        for event in engine.run(events):
            if event.flags & genai.EngineEventFlags.FAILED:
                raise RuntimeError(f"the Engine failed with {event.error_code}")
            if event.flags & genai.EngineEventFlags.TOKEN:
                tokens[requests.index(event.request)].append(event.token)
    return tokens


def with_draft(target, draft, scratch):
    """A copy of the target's folder with the draft inside it, as docs/applications.md says."""
    folder = shutil.copytree(target, scratch / "paired")
    shutil.copytree(draft, folder / "draft")
    config, small = (
        json.loads((each / "genai_config.json").read_text()) for each in (target, draft)
    )
    config["model"]["draft"] = small["model"]["decoder"] | {"filename": "draft/model.onnx"}
    for decoder in ("decoder", "draft"):
        config["model"][decoder]["session_options"] = {"intra_op_num_threads": 1}
    (folder / "genai_config.json").write_text(json.dumps(config))
    return folder


def second_turn(folder, runs_the_last_token):
    """genai's error, if it gives one."""
    generator = genai.Generator(model := genai.Model(str(folder)), genai.GeneratorParams(model))
    generator.append_tokens(np.array([20, 21], np.int32))
    generator.generate_next_token()
    if runs_the_last_token:
        generator.get_logits()
    try:
        generator.append_tokens(np.array([22, 23], np.int32))
    except RuntimeError as refusal:
        return str(refusal)
    return None
