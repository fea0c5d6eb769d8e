"""Runs the kernels on an NVIDIA GPU, as data-parallel passes with prefix sums between them."""
