"""Turns a Hugging Face checkpoint into ONNX graphs, without torch."""
