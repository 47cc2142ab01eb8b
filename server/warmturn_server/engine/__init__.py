"""Continuous batching: one thread that schedules requests, runs the model and samples."""
