"""Import this before onnxruntime or genai, whose wheels otherwise report usage over the network."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
