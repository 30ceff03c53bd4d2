"""A Triton kernel for each of `backends/common/gpu/kernels.py`. Arguments in capitals are fixed at compilation."""
