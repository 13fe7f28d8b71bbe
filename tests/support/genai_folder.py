"""What it takes to run a model folder as genai would, whoever exported it."""

import json
from pathlib import Path

import onnx

from attnc.runtime.binding import session_options


class GenaiFolder:
    def __init__(self, path):
        self.path = Path(path)
        self.config = _json(self.path / "genai_config.json")
        self.manifest = _json(self.path / "attnc.json")
        self.decoder = self.config.get("model", {}).get("decoder", {})

    @property
    def graph(self):
        return self.path / self.decoder.get("filename", "model.onnx")

    def ort_options(self):
        settings = {k: v for k, v in self.session_options.items() if k != "provider_options"}
        return session_options(1, settings)

    @property
    def captures(self):
        return self.provider_options.get("enable_cuda_graph") == "1"

    @property
    def session_options(self):
        return self.decoder.get("session_options", {})

    @property
    def provider_options(self):
        listed = self.session_options.get("provider_options", ())
        return next((dict(each["cuda"]) for each in listed if "cuda" in each), {})

    @property
    def fixed_buffers(self):
        if self.manifest:
            return self.manifest["contract"]["fixed_buffers"]
        return self.config["search"]["past_present_share_buffer"]

    @property
    def written_in_place(self):
        states = self.manifest["contract"]["states"] if self.manifest else ()
        return {state["output"] for state in states if state["update"] in ("scatter", "ring")}

    def slots(self, layer, room):
        """The length of a layer's fixed buffers, as genai allocates them."""
        if not self.config:
            states = self.manifest["contract"]["states"]
            return min(room, *(state["shape"][1] for state in states if state["layer"] == layer))
        window = self.decoder.get("sliding_window")
        if window and layer in (window.get("layers") or [layer]):
            return min(room, window["window_size"] + window.get("cache_slack", 0))
        return room


def _json(file):
    return json.loads(file.read_text(encoding="utf-8")) if file.exists() else {}


def graphs_in(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                yield from graphs_in(attribute.g)
