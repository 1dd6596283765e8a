"""Sums of a profile as Triton kernels, on CUDA. Triton is imported only once a CUDA tensor arrives."""
