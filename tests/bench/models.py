"""The two checkpoints that the speed figures are about."""

import json

import attnc
from attnc.checkpoints.locate import locate
from attnc.frontend.load import load
from attnc.resources import SPECS
from tests.bench.peer import CACHE

# The 12B's attention and little else, so that attention is what is measured.
_THIN = {
    "vocab_size": 49152,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 256,
    "num_global_key_value_heads": 1,
    "global_head_dim": 512,
    "sliding_window": 1024,
    "max_position_embeddings": 32768,
}


def smollm2():
    """The spec and the checkpoint folder."""
    spec = SPECS / "smollm2.kv"
    return spec, locate(load(spec, {}).model.checkpoint)


def thin_gemma4():
    """The spec and the checkpoint folder, which has random weights and the 12B's media layout."""
    folder, spec = CACHE / "thin-gemma4", CACHE / "thin-gemma4.kv"
    if not spec.exists():
        from tests.support.tiny import make

        make("gemma4", folder, **_THIN)
        # The builder reads only the published spelling of the global layer's shape.
        config = json.loads((folder / "config.json").read_text())
        del config["text_config"]["per_layer_config"]
        config["text_config"] |= _THIN
        (folder / "config.json").write_text(json.dumps(config))
        attnc.init(folder, spec)
    return spec, folder
