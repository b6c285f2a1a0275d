"""Compiles the Triton kernels for each generation of NVIDIA GPU, and holds them to its limits. It needs no GPU."""
