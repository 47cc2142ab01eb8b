"""The paged layout on a CPU, with our own kernels."""
