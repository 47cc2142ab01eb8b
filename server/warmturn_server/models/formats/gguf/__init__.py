"""Reads GGUF files: their header, their quantized blocks, their tokenizer, and each family's names for things."""
