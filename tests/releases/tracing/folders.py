"""A model folder made fit to trace: its graphs and configs, over weights that take no room."""

import json
import shutil
from pathlib import Path

import onnx


class HollowFolder:
    """A copy of a folder by attnc or another exporter, whose data files are sparse."""

    def __init__(self, source, path):
        self.path, self.attributes, sizes = Path(path), {}, {}
        for file in (*Path(source).glob("*.onnx"), *Path(source).glob("*config.json")):
            shutil.copy(file, self.path)
        for file in self.path.glob("*.onnx"):
            for graph in _graphs(onnx.load(file, load_external_data=False).graph):
                for node in graph.node:
                    if "Attention" in node.op_type:
                        self.attributes[node.name] = {a.name: a.i for a in node.attribute}
                for tensor in graph.initializer:
                    if where := {entry.key: entry.value for entry in tensor.external_data}:
                        end = int(where.get("offset", 0)) + int(where["length"])
                        sizes[where["location"]] = max(end, sizes.get(where["location"], 0))
        for name, size in sizes.items():
            with (self.path / name).open("wb") as file:
                file.truncate(size)
        self.config = _json(Path(source, "genai_config.json"))
        self.manifest = _json(Path(source, "attnc.json"))
        self.decoder = self.config.get("model", {}).get("decoder", {})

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


def _graphs(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                yield from _graphs(attribute.g)
