"""A plan to ONNX graphs and runtime configs."""
