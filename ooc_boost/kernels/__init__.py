"""Compiling and caching numba kernels, and the intrinsics and functions that they share."""
