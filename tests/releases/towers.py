"""What a release of genai must do for a model with an image tower. It runs in that release."""

from attnc.frontend.load import load
from attnc.runtime.genai_session import GenaiSession
from attnc.verification.image_files import compare_image_files
from attnc.verification.transformers_images import transformers_images
from tests.support.parity import errors, numpy_reference

# The tiny checkpoint of each.
TYPES = {
    "genai_type_gemma3": "gemma3",
    "genai_type_gemma4": "gemma4-26b",
    "genai_type_qwen3_vl": "qwen3_vl",
    "genai_type_qwen3_5": "qwen3_5",
}


def works(folder, spec, weights):
    reference = numpy_reference(load(spec, {}).model, weights)
    found = errors(folder, reference, only=["adjacent images", "padded batch", "long prompt"])
    [files] = compare_image_files(GenaiSession(folder, threads=1), transformers_images(weights), [])
    return files.passed and max(found.values()) < 1e-3
