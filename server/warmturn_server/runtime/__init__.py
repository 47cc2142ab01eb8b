"""Runs compiled models on ONNX Runtime, and holds their KV caches."""
