"""A model folder made fit to trace: its graphs and configs, over weights that take no room."""

import shutil
from pathlib import Path

import onnx

from tests.support.genai_folder import GenaiFolder, graphs_in


class HollowFolder(GenaiFolder):
    """A copy of a folder by attnc or another exporter, whose data files are sparse."""

    def __init__(self, source, path):
        super().__init__(source)
        self.path, self.attributes, sizes = Path(path), {}, {}
        self.outer_weights = {}  # bytes by node, which ORT's profile takes for a branch's inputs
        for file in (*Path(source).glob("*.onnx"), *Path(source).glob("*config.json")):
            shutil.copy(file, self.path)
        for file in self.path.glob("*.onnx"):
            main = onnx.load(file, load_external_data=False).graph
            entries = ((t.name, entry) for t in main.initializer for entry in t.external_data)
            lengths = {name: int(entry.value) for name, entry in entries if entry.key == "length"}
            for graph in graphs_in(main):
                for node in graph.node:
                    if node.name and graph is not main:
                        self.outer_weights[node.name] = sum(lengths.get(x, 0) for x in node.input)
                    if "Attention" in node.op_type:
                        self.attributes[node.name] = {a.name: a.i for a in node.attribute}
                for tensor in graph.initializer:
                    if where := {entry.key: entry.value for entry in tensor.external_data}:
                        end = int(where.get("offset", 0)) + int(where["length"])
                        sizes[where["location"]] = max(end, sizes.get(where["location"], 0))
        for name, size in sizes.items():
            with (self.path / name).open("wb") as file:
                file.truncate(size)
