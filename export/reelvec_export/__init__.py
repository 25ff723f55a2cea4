"""A torch module to ONNX, the check that it still computes the same, and a cache for the result."""
