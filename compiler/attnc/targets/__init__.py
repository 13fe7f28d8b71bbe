"""What each ONNX Runtime and genai release can do. No other package compares versions."""
