"""Finds, reads and compiles models: the Hub, weight formats, architectures and ONNX exports."""
