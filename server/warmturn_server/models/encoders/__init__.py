"""Encoders, which read a whole text at once and keep no cache: embedding models and cross-encoders."""
