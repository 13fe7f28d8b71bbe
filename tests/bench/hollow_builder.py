"""Runs genai's model builder on a config.json alone, to get a full-size graph with no weights.

Its arguments are a folder of libraries that the builder needs, and then the builder's own.
"""

import math
import runpy
import sys
from pathlib import Path

_SMALL = 1 << 16  # elements


def main():
    sys.path.insert(0, sys.argv.pop(1))
    sys.modules["kernels"] = None
    import onnx_ir as ir
    import onnxruntime_genai
    import torch
    import transformers

    sys.path.insert(0, str(Path(onnxruntime_genai.__file__).with_name("models")))
    import builders

    register, end = builders.Model.make_initializer, 0

    def load_weights(_, folder):
        config = transformers.AutoConfig.from_pretrained(folder).get_text_config()
        with torch.device("meta"):
            model = getattr(transformers, config.architectures[0])(config)
        vectors = {k: torch.ones(v.shape) for k, v in model.state_dict().items() if v.ndim < 2}
        model.load_state_dict(vectors, strict=False, assign=True)
        return model

    def make_initializer(builder, tensor, /, name, *, to=None, **options):
        nonlocal end
        if to is None or math.prod(getattr(tensor, "shape", ())) < _SMALL:
            return register(builder, tensor, name, to=to, **options)
        shape, start = ir.Shape(tensor.shape), end
        end += math.prod(tensor.shape) * int(to.itemsize)
        hollow = ir.ExternalTensor("hollow", start, end - start, to, shape=shape, name=name)
        return register(builder, hollow, name)

    def save_model(builder, folder):
        builder.model.graph.sort()
        ir.save(builder.model, Path(folder, builder.filename))

    builders.Model.load_weights = builders.Gemma4Model.load_weights = load_weights
    builders.Model.make_initializer, builders.Model.save_model = make_initializer, save_model
    runpy.run_module("builder", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
