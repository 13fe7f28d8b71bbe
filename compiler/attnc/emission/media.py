"""The graphs in front of a decoder that takes images and audio."""

from __future__ import annotations

from attnc.emission.graph import Builder, Graph, Value
from attnc.emission.ops.tensors import TensorEmitter
from attnc.ir import program as p
from attnc.ir.model import Encoder, Media
from attnc.lowering.plan import Plan


def embedding_graph(plan: Plan, media: Media) -> Graph:
    """Token embeddings, with features written over their placeholders in order."""
    b, dtype = Builder("embedding"), plan.target.dtype
    emitter = TensorEmitter(b, plan)
    ids = b.input("input_ids", "i64", ("batch", "sequence"))
    tokens = b("Reshape", ids, [-1])
    merge = next(t for t in plan.model.decoder.tensors if isinstance(t.op, p.WithMedia))
    source = merge.inputs[0]
    embedded = emitter.run(plan.model.decoder.ancestors(source), {"tokens": tokens})
    rows = emitter.convert(embedded, source, dtype)
    for kind, encoder in (("image", media.image), ("audio", media.audio)):
        if encoder:
            features = b.input(f"{kind}_features", dtype, (f"{kind}_tokens", merge.width))
            with b.scope(f"/{kind}"):
                rows = _place(b, rows, ids, tokens, encoder.token, features, kind)
    embeds = b("Reshape", rows, b("Concat", b("Shape", ids), [merge.width], axis=0))
    b.output(embeds, "inputs_embeds", dtype, ("batch", "sequence", merge.width))
    return b.finish()


def vision_graph(plan: Plan, encoder: Encoder) -> Graph:
    b, width = Builder("vision"), encoder.input_width
    pixels = b.input("pixel_values", "f32", ("images", "patches", width))
    grid = b("Reshape", b.input("pixel_position_ids", "i64", ("images", "patches", 2)), [-1, 2])
    real = b("Less", -1, b("Gather", grid, 0, axis=1))
    grid = b("Compress", grid, real, axis=0)
    inputs = {
        "pixels": b("Compress", b("Reshape", pixels, [-1, width]), real, axis=0),
        "patch_x": b("Gather", grid, 0, axis=1),
        "patch_y": b("Gather", grid, 1, axis=1),
    }
    return _encode(b, plan, encoder, inputs, "image")


def audio_graph(plan: Plan, encoder: Encoder) -> Graph:
    b, width = Builder("audio"), encoder.input_width
    samples = b.input("audio_embeds", "f32", ("clips", "frames", width))
    return _encode(b, plan, encoder, {"samples": b("Reshape", samples, [-1, width])}, "audio")


def _encode(b: Builder, plan: Plan, encoder: Encoder, inputs: dict[str, Value], kind: str) -> Graph:
    emitter, dtype, result = TensorEmitter(b, plan), plan.target.dtype, encoder.program.result
    features = emitter.convert(emitter.run(encoder.program.tensors, inputs), result, dtype)
    b.output(features, f"{kind}_features", dtype, (f"{kind}_tokens", result.width))
    return b.finish()


def _place(
    b: Builder, rows: Value, ids: Value, tokens: Value, token: int, features: Value, kind: str
) -> Value:
    places = b("Transpose", b("NonZero", b("Equal", tokens, token)))
    # Sampling can produce a lone placeholder, which stays text. Any other mismatch must fail.
    several = b("Sub", b("Shape", ids, start=1), 1)
    strict = b("Min", b("Add", several, b("Shape", features, end=1)), 1)
    places = b("Slice", places, [0], b("Mul", b("Shape", places, end=1), strict), [0])
    name = f"each_{kind}_placeholder_needs_features,_and_genai_encodes_media_in_the_first_turn_only"
    with b.scope("/check"):
        return b("ScatterND", rows, places, features, name=name)
