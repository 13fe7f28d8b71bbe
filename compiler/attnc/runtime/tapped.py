"""A driver whose decoder has been given extra outputs."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from attnc.emission import names
from attnc.runtime import binding
from attnc.runtime.binding import LoadedGraph
from attnc.runtime.driver import Driver


class TappedDriver(Driver):
    """Runs `graph` over the folder's weights. `output` also gives the `taps`."""

    def __init__(self, folder: Path, graph: bytes, taps: Sequence[str], **options: Any) -> None:
        self._graph = graph
        super().__init__(folder, **options)
        self._contract = self._contract.copy()
        self._contract["scores"] = list(taps)  # the outputs that a step fetches beside the logits

    def _load(self, name: str, options: Any = None) -> LoadedGraph:
        if name != names.DECODER:
            return super()._load(name, options)
        weights = {"session.model_external_initializers_file_folder_path": self._folder}
        options = binding.session_options(
            self._threads, self._contract["session_options"] | weights
        )
        return LoadedGraph(self._folder / name, self._provider, options, None, self._graph)
