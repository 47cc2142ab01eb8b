"""Metrics, logs and traces. None of them ever holds a prompt, a reply or a key."""
