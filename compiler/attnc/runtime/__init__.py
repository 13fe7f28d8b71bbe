"""Running compiled models. No other package imports onnxruntime or genai."""
