"""Every graph of a plan."""

from __future__ import annotations

from attnc.emission import media, names
from attnc.emission.decoder import decoder_graph
from attnc.emission.graph import Graph
from attnc.lowering.plan import Plan


def build(plan: Plan) -> dict[str, Graph]:
    """Each graph by its file's name. They all read one data file."""
    graphs = {names.DECODER: decoder_graph(plan)}
    if encoders := plan.model.media:
        graphs[names.EMBEDDING] = media.embedding_graph(plan, encoders)
        graphs[names.VISION] = media.vision_graph(plan, encoders.image)
        if encoders.audio:
            graphs[names.AUDIO] = media.audio_graph(plan, encoders.audio)
    return graphs
