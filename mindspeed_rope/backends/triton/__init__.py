"""The `triton` back end: kernels for CUDA and ROCm, and for CPU under Triton's interpreter."""
