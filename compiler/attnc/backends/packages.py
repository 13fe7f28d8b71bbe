"""The pip packages that run each provider's builds: ONNX Runtime's, and genai's."""

from collections.abc import Mapping

from attnc.options import Provider

PACKAGES: Mapping[Provider, tuple[str, str]] = {
    "cpu": ("onnxruntime", "onnxruntime-genai"),
    "cuda": ("onnxruntime-gpu[cuda,cudnn]", "onnxruntime-genai-cuda"),
}
