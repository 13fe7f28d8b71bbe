"""The arrays that a folder's graphs read from its data file."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from attnc.runtime.libraries import reporting
from attnc.runtime.session import Array


def stored_arrays(graphs: Sequence[Path]) -> dict[str, Array]:
    """Flat, and mapped rather than read. Views such as `name@rows` and `name@3` are one array."""
    views: dict[str, list[ir.ExternalTensor]] = defaultdict(list)
    arrays: dict[str, Array] = {}
    with reporting(f"cannot read the weights of {graphs[0]}"):
        for model in map(ir.load, graphs):
            for graph in model.graphs():
                for name, value in graph.initializers.items():
                    if isinstance(value.const_value, ir.ExternalTensor):
                        views[name.partition("@")[0]].append(value.const_value)
        files = {path: np.memmap(path, mode="r") for path in {v[0].path for v in views.values()}}
        for name, own in views.items():
            start = min(view.offset or 0 for view in own)
            end = max((view.offset or 0) + view.nbytes for view in own)
            arrays[name] = np.asarray(files[own[0].path][start:end]).view(own[0].dtype.numpy())
    return arrays
