"""The graphs in front of a decoder that takes images and audio."""

from __future__ import annotations

from attnc.emission.graph import Builder, Element, Graph, Shape, Value
from attnc.emission.ops.tensors import TensorEmitter
from attnc.emission.towers import program
from attnc.emission.towers.inputs import encoded
from attnc.ir import program as p
from attnc.ir.model import Encoder, Media
from attnc.ir.patches import WholeImages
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
    if deeper := merge.width - source.width:  # text has no features of the further levels
        zeros = b("Expand", b.const(0.0, dtype), b("Concat", b("Shape", tokens), [deeper], axis=0))
        rows = b("Concat", rows, zeros, axis=1)
    for kind, encoder in (("image", media.image), ("audio", media.audio)):
        if encoder:
            with b.scope(f"/{kind}"):
                given = _features(b, encoder, kind, dtype)
                rows = _place(b, rows, ids, tokens, encoder.token, given, kind)
    embeds = b("Reshape", rows, b("Concat", b("Shape", ids), [merge.width], axis=0))
    b.output(embeds, "inputs_embeds", dtype, ("batch", "sequence", merge.width))
    return b.finish()


def vision_graph(plan: Plan, encoder: Encoder) -> Graph:
    b, dtype = Builder("vision"), plan.target.dtype
    found = encoded(
        b, encoder, lambda image: program.features(b, plan, encoder.program, image), dtype
    )
    rows: Shape = ("image_tokens",)
    if isinstance(layout := encoder.layout, WholeImages):
        rows = ("images", (layout.side // layout.patch // encoder.merge) ** 2)
    b.output(found, "image_features", dtype, (*rows, encoder.program.result.width))
    return b.finish()


def audio_graph(plan: Plan, encoder: Encoder) -> Graph:
    b, width = Builder("audio"), encoder.input_width
    samples = b("Reshape", b.input("audio_embeds", "f32", ("clips", "frames", width)), [-1, width])
    emitter, dtype, result = TensorEmitter(b, plan), plan.target.dtype, encoder.program.result
    found = emitter.convert(
        emitter.run(encoder.program.tensors, {"samples": samples}), result, dtype
    )
    b.output(found, "audio_features", dtype, ("audio_tokens", result.width))
    return b.finish()


def _features(b: Builder, encoder: Encoder, kind: str, element: Element) -> Value:
    name, width = f"{kind}_features", encoder.program.result.width
    if not isinstance(encoder.layout, WholeImages):
        return b.input(name, element, (f"{kind}_tokens", width))
    # genai gives these three axes, but only two if the prompt has no image.
    given = b.input(name, element, ())
    given.shape = None
    return b("Reshape", given, [-1, width])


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
