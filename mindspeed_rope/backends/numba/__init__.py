"""The `numba` back end: threaded vector kernels for CPU."""
