"""Transcripts and turns. The transcript is the truth, and the KV cache a disposable copy of it."""
