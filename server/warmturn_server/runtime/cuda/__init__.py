"""The paged layout on an NVIDIA GPU."""
