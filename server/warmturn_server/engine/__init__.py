"""Continuous batching: one thread that schedules, runs and samples."""
