"""The caches of layers that keep only part of the past: sliding windows, and recurrent states."""
